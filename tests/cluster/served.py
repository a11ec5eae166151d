"""Runs first in each rank. Rank 0 notes what Ceph's OSD sent to clients during each restore.

This is the truth that verdicts are held against. It changes nothing in the product.
"""

import json
import socket


def served_so_far():
    with socket.socket(socket.AF_UNIX) as osd:
        osd.connect("/dev/shm/osd.asok")
        osd.sendall(b'{"prefix": "perf dump", "logger": "osd"}\0')
        with osd.makefile("rb") as reply:
            length = int.from_bytes(reply.read(4), "big")
            return json.loads(reply.read(length))["osd"]["op_r_out_bytes"]


def note_every_restore(path):
    from hpcckpt.ranks.driver import Driver

    restore = Driver.restore

    def counted(driver, checkpoint, *more):
        before = served_so_far()
        restore(driver, checkpoint, *more)
        name = driver.plan.variants[checkpoint.variant].name
        with open(path, "a") as notes:
            print(name, served_so_far() - before, file=notes)

    Driver.restore = counted
