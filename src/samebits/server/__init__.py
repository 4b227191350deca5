"""An OpenAI-compatible server over one engine. docs/server.md describes it."""
