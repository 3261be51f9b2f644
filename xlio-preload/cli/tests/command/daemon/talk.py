"""`talk.py listen|ADDRESS PORT`: one checked exchange after another, with a dot printed for each."""
import os
import socket
import sys
import time

port = int(sys.argv[2])
if sys.argv[1] == "listen":
    connection = socket.create_server(("", port)).accept()[0]
    while data := connection.recv(64):
        connection.sendall(data)
else:
    connection = socket.create_connection((sys.argv[1], port))
    for _ in range(200_000):
        question = os.urandom(64)
        connection.sendall(question)
        assert connection.recv(64, socket.MSG_WAITALL) == question
        os.write(1, b".")
        time.sleep(0.0003)
