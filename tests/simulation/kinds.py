"""The four simulators of one engine's cache, the sets of them that a feature concerns, and two more sets."""

from simulation.groups import GroupSimulator
from simulation.hybrid import HybridSimulator
from simulation.peers import PeerHybridSimulator, PeerSimulator
from simulation.sharing import SharingHybridSimulator, SharingSimulator
from simulation.simulator import Simulator

KINDS = Simulator, HybridSimulator, SharingSimulator, SharingHybridSimulator
PLAIN = Simulator, SharingSimulator
HYBRID = HybridSimulator, SharingHybridSimulator
WITH_PEERS = PeerSimulator, PeerHybridSimulator
GROUPS = (GroupSimulator,)
WITH_TENANTS = SharingSimulator, SharingHybridSimulator
