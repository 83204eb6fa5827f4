"""A run: `fit`, by the rules in docs/runs.md, and what it shows and keeps."""
