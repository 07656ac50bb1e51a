from .base import Env as Env
from .gymnasium.nested import PaddedSet as PaddedSet
from .gymnasium.nested import RowsAsSet as RowsAsSet
from .gymnasium.time_feature import TimeFeature as TimeFeature
from .jax.env import Task as Task
from .jax.suites import Gymnax as Gymnax
from .registry import make as make
from .spaces import spec_from_spaces as spec_from_spaces
