"""What particular kinds of layer need in order to run in another dtype than their neighbours."""
