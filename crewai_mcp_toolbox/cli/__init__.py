"""The crewai-mcp command."""
