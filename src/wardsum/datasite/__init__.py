"""The hospital's side: review, sandbox, release gate, ledger and audit log."""
