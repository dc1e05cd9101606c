"""Times flows in SimGrid. Run by the Python that has it: fabrics as JSON in, each flow's end as JSON out."""

import json
import sys

import simgrid

IDEAL = ["network/model:CM02", "network/crosstraffic:0", "network/TCP-gamma:0"]
engine = simgrid.Engine(["flows", "--log=root.thres:critical", *(f"--cfg={each}" for each in IDEAL)])
zone, fabrics = simgrid.NetZone.create_full_zone("all"), json.load(sys.stdin)
ends, actors = [[0.0] * len(fabric["flows"]) for fabric in fabrics], []


def send(source, target, flow, own_ends, at):
    simgrid.this_actor.sleep_for(flow["start_s"])
    simgrid.Comm.sendto(source, target, flow["bytes"])
    own_ends[at] = simgrid.Engine.clock


for number, fabric in enumerate(fabrics):
    links = [zone.create_link(f"{number}/{at}", rate).seal() for at, rate in enumerate(fabric["bytes_per_s"])]
    for at, flow in enumerate(fabric["flows"]):  # a pair of hosts for each flow, so that it has its own route
        source, target = (zone.create_host(f"{number}/{at}/{end}", 1).seal() for end in "ab")
        route = [simgrid.LinkInRoute(links[link]) for link in flow["links"]]
        zone.add_route(source.netpoint, target.netpoint, None, None, route, False)
        actors.append((source, target, flow, ends[number], at))
zone.seal()
for arguments in actors:
    simgrid.Actor.create("send", arguments[0], send, *arguments)
engine.run()
json.dump(ends, sys.stdout)
