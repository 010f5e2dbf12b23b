"""An agent that starts in milliseconds: one call, its reply printed. Usage: quick_agent.py PROMPT [SHELL COMMAND]"""

import json
import os
import socket
import sys

if __name__ == "__main__":
    address, _, path = os.environ["OPENAI_BASE_URL"].removeprefix("http://").partition("/")
    request = {"model": os.environ["OPENAI_MODEL"], "messages": [{"role": "user", "content": sys.argv[1]}]}
    body = json.dumps(request | {"max_tokens": int(os.environ.get("MAX_TOKENS", 200))})
    head = (
        f"POST /{path}/chat/completions HTTP/1.0\r\nHost: {address}\r\nContent-Type: application/json\r\n"
        f"Authorization: Bearer {os.environ['OPENAI_API_KEY']}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(tuple(address.split(":"))) as connection:
        connection.sendall((head + body).encode())
        answer = json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
    print(answer["choices"][0]["message"]["content"], flush=True)
    if sys.argv[2:]:
        os.execv("/bin/sh", ["sh", "-c", sys.argv[2]])
