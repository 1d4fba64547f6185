"""Commands that come before a start: `init`, `doctor`, `validate` and `import`."""
