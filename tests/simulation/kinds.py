"""The four simulators, and the groups of them that a feature concerns."""

from simulation.hybrid import HybridSimulator
from simulation.sharing import SharingHybridSimulator, SharingSimulator
from simulation.simulator import Simulator

KINDS = Simulator, HybridSimulator, SharingSimulator, SharingHybridSimulator
PLAIN = Simulator, SharingSimulator
HYBRID = HybridSimulator, SharingHybridSimulator
WITH_TENANTS = SharingSimulator, SharingHybridSimulator
