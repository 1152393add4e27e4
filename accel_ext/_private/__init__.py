"""Every use of another library's private API, in files by library. `tests/test_private_apis.py` pins them."""
