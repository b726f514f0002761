"""slow_pmi.py RANKS PROGRAM...: a PMI-1 server that is as late as a slurmstepd which waits for a core.

Slurm takes one read for one request, and drops the rest. This server fails where Slurm would lose a request.
"""

import os
import select
import socket
import subprocess
import sys
import time

DELAY_SECONDS = 0.02
ANSWERS = {
    "init": "response_to_init rc=0 pmi_version=1 pmi_subversion=1",
    "get_my_kvsname": "my_kvsname rc=0 kvsname=1.0",
    "get_appnum": "appnum rc=0 appnum=-1",
    "put": "put_result rc=0",
    "finalize": "finalize_ack rc=0",
}


def serve(clients: list[socket.socket]) -> None:
    store: dict[str, str] = {}
    in_barrier: list[socket.socket] = []
    while clients:
        select.select(clients, [], [])
        time.sleep(DELAY_SECONDS)
        for client in select.select(clients, [], [], 0)[0]:
            request, _, lost = client.recv(1024).decode().partition("\n")
            if lost:
                sys.exit(f"handled {request!r}, and lost {lost!r}")
            if not request:
                clients.remove(client)
                continue
            fields = dict(field.split("=", 1) for field in request.split())
            command = fields["cmd"]
            if command == "abort":
                sys.exit(int(fields["exitcode"]))
            if command == "put":
                store[fields["key"]] = fields["value"]
            if command == "barrier_in":
                in_barrier.append(client)
                if len(in_barrier) == len(clients):
                    while in_barrier:
                        in_barrier.pop().send(b"cmd=barrier_out rc=0\n")
            elif command == "get":
                client.send(f"cmd=get_result rc=0 value={store[fields['key']]}\n".encode())
            else:
                client.send(f"cmd={ANSWERS[command]}\n".encode())


def main() -> None:
    clients = []
    ranks = []
    for rank in range(int(sys.argv[1])):
        ours, theirs = socket.socketpair()
        place = {"PMI_FD": str(theirs.fileno()), "PMI_RANK": str(rank), "PMI_SIZE": sys.argv[1]}
        ranks.append(subprocess.Popen(sys.argv[2:], pass_fds=[theirs.fileno()], env=os.environ | place))
        theirs.close()
        clients.append(ours)
    try:
        serve(clients)
        sys.exit(max(abs(process.wait()) for process in ranks))
    finally:
        for process in ranks:
            process.kill()


main()
