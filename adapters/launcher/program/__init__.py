"""An agent that is a program: its command line, its variables, its folders and its processes."""
