"""Weight swaps: their order, the requests that make one, and the replies that go on through one."""
