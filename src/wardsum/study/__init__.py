"""What a study is: its manifest, its plan, and the code that runs in the sandbox."""
