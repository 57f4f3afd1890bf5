"""From a cell in any framework to a program for the kernels. See docs/architecture.md."""
