"""The server of E2B's code interpreter protocol, which runs in the guest.

A request comes to `routes`, which finds its context in `contexts`. A `context` gives each `run` its turn on a Jupyter
`kernel` of one of the `languages`. `events` turns the kernel's messages into the protocol's, and `stream` sends them.
"""
