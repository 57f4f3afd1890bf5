"""From a cell in any framework to a program for the kernels. docs/architecture.md has the way."""
