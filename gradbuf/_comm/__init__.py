"""Process groups, gradbuf's own communicators on them, and exchanges through their store."""

from gradbuf._comm.call_guards import CallGuards
from gradbuf._comm.context import CommContext, check_group
from gradbuf._comm.hook import CommHook, Hook
from gradbuf._comm.parallel import ModelPosition, ParallelGroups, parallel_groups, position_in
from gradbuf._comm.pending_gathers import PendingGathers
from gradbuf._comm.rendezvous import Rendezvous, meet
from gradbuf._comm.weight_guards import await_weights
