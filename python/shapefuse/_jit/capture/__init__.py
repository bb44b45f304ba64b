"""Following a function while it is traced, to learn what it reads and changes."""
