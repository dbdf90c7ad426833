"""A host's address, IPv4 or IPv6, in the forms that libraries want."""

import socket
from ipaddress import ip_address


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def url_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def is_loopback(host: str) -> bool:
    return ip_address(host).is_loopback
