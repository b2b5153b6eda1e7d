"""Driver-side tools: the guard, session set-up, preflight checks and the audit."""
