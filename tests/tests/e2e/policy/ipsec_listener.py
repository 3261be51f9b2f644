"""Listens at a port under an IPsec policy of the socket's own, and passes the socket to standard input."""
import socket
import struct
import sys

IP_XFRM_POLICY, OUT = 17, 1
port = int(sys.argv[1])
# `struct xfrm_userpolicy_info`, which selects by source port.
policy = struct.pack("!36xHH", port, 0xFFFF) + struct.pack("=H118xB7x", socket.AF_INET, OUT)
# `struct xfrm_user_tmpl`. It is optional, so the connection works without keys.
template = struct.pack("=20xB3xH24x?13x", socket.IPPROTO_ESP, socket.AF_INET, True)
listener = socket.create_server(("", port))
listener.setsockopt(socket.IPPROTO_IP, IP_XFRM_POLICY, policy + template)
socket.send_fds(socket.socket(fileno=0), [b"x"], [listener.fileno()])
