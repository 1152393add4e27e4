"""Repeating a run from its options, its model card, and uploading it to a Hub that is a mock on loopback."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from recipes import clm
from tests.finetune.support import TEXT, Run, assert_same_run, save_model
from tests.support import reset_accelerate


def test_the_options_repeat_the_run_and_nothing_names_this_machine(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = shutil.copy(TEXT, tmp_path / "a|b`<b>: #.txt")
    name = "no\n---\n# heading ``` <script>"
    first = recipe(train_file=odd, lora_rank=2, run_name=name, sample_prompt="null", packing="off", max_train_steps=2)
    reset_accelerate()
    assert clm.main(["--config", "out/options.yaml", "--output_dir", "again", "--cache_dir", "cache"]) == 0
    assert_same_run(Run(tmp_path / "again"), first)
    options, text = ((first.folder / file).read_text() for file in ("options.yaml", "README.md"))
    assert options == (tmp_path / "again" / "options.yaml").read_text()
    assert not any(
        mark in content for content in (options, text) for mark in (f" {tmp_path.parent}", f"'{tmp_path.parent}")
    )
    card = huggingface_hub.ModelCard(text)
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    assert "\n# ```` no --- # heading ``` <script> ````\n" in text and "\n- `` a|b`<b>: #.txt ``\n" in text
    assert f"| `eval_loss` | {first.results['initial_eval_loss']:.4f} | {first.results['eval_loss']:.4f} |" in text


@pytest.fixture
def hub(monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        calls, refuses = {}, None

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            what = next(
                w
                for w in ("whoami", "create", "auth-check", "validate", "preupload", "tree", "commit")
                if w in self.path
            )
            self.calls[what] = body
            reply = {
                "name": "someone",
                "url": f"{address}/someone/out",
                "commitUrl": f"{address}/someone/out/commit/1",
                "commitOid": "1",
            }
            if what == "preupload":
                reply = {
                    "files": [x | {"uploadMode": "regular", "shouldIgnore": False} for x in json.loads(body)["files"]]
                }
            if what == "tree":
                reply = [
                    {"type": "file", "path": name, "size": 1, "oid": "1"}
                    for name in ("adapter_config.json", "notes.txt")
                ]
            self.send_response(403 if what == self.refuses else 200)
            self.send_header("Content-Length", str(len(content := json.dumps(reply).encode())))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Hub
        server.shutdown()


def test_the_export_alone_goes_to_a_private_repository(recipe, hub):
    run = recipe(push_to_hub=True, max_train_steps=1)
    created = json.loads(hub.calls["create"])
    assert created["name"] == "out" and (created.get("private") or created.get("visibility") == "private")
    lines = [json.loads(line) for line in hub.calls["commit"].splitlines()[1:]]
    assert [line["value"]["path"] for line in lines if line["key"] == "deletedFile"] == ["adapter_config.json"]
    sent = {line["value"]["path"] for line in lines if line["key"] == "file"}
    assert sent == {path.name for path in run.folder.iterdir()} - {
        "step_1",
        "metrics.jsonl",
        "all_results.json",
        "loss.png",
    }
    assert "path = 'someone/out'" in (run.folder / "README.md").read_text()
    assert not any(b"hf_secret" in (run.folder / name).read_bytes() for name in sent)


@pytest.mark.parametrize("rank", [0, 2])
def test_nothing_of_the_users_own_is_uploaded(recipe, hub, tmp_path, rank):
    base = save_model(tmp_path / "alice" / "base")
    for name in ("LICENSE", "private.csv"):
        (base / name).write_text("text")
    data = shutil.copy(TEXT, base.parent)
    run = recipe(push_to_hub=True, max_train_steps=1, model_name_or_path=base, train_file=data, lora_rank=rank)
    lines = [json.loads(line) for line in hub.calls["commit"].splitlines()[1:]]
    sent = {x["value"]["path"]: base64.b64decode(x["value"]["content"]) for x in lines if x["key"] == "file"}
    assert "private.csv" not in sent and ("LICENSE" in sent) == ("not uploaded: private.csv" in run.out) == (not rank)
    assert [name for name, content in sent.items() if b"alice" in content] == []


@pytest.mark.parametrize(("refuses", "said"), [("whoami", "hf auth login"), ("auth-check", "--hub_model_id")])
def test_the_right_to_write_is_checked_before_training(refuses, said, recipe, hub):
    hub.refuses = refuses
    run = recipe(push_to_hub=True, fails=True)
    assert said in run.error and not run.folder.exists()


def test_a_failed_upload_loses_nothing_and_says_how_to_retry(recipe, hub):
    hub.refuses = "commit"
    run = recipe(push_to_hub=True, hub_model_id="someone/out", max_train_steps=1, fails=True)
    assert f"hf upload someone/out {run.folder} . --include" in run.error
    assert (run.folder / ".upload" / "options.yaml").is_file() and run.weights and run.results["steps"] == 1
