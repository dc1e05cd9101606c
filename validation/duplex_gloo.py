"""`moesim`, with an all-to-all on gloo's sends and receives that uses both directions of a link at once.

A gloo rank sends only after the peer has announced its receive. `all_to_all_single` posts the send first, so that the
announcement waits behind the data on their one connection, and the two directions take turns. NCCL's do not.
"""

import torch.distributed as dist

from moesim.cli import main


def receives_first(inbox, outbox, received=None, sent=None, group=None):
    rank, size = group.rank(), group.size()
    arriving, leaving = inbox.split(received or len(inbox) // size), outbox.split(sent or len(outbox) // size)
    peers = [(rank + step) % size for step in range(1, size)]
    transfers = [dist.irecv(arriving[peer], group=group, group_src=peer) for peer in peers]
    transfers += [dist.isend(leaving[peer], group=group, group_dst=peer) for peer in peers]
    arriving[rank].copy_(leaving[rank])
    for transfer in transfers:
        transfer.wait()


if __name__ == "__main__":
    dist.all_to_all_single = receives_first
    main()
