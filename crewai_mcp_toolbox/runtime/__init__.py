"""The worker thread, deadlines, and the rules for where users' code runs. It knows no MCP."""
