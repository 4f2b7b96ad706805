"""``python -m crewai_mcp_toolbox`` is ``crewai-mcp``."""

from .cli import main

if __name__ == "__main__":
    main()
