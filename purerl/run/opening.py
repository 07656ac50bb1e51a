"""A session with its first state: a new one, or that of a folder's newest intact checkpoint."""

import contextlib
from collections.abc import Iterator

from purerl.config.revise import edits
from purerl.config.schema import Config
from purerl.errors import InputError
from purerl.run import seeds
from purerl.run.environments import Environments
from purerl.run.progress import Progress
from purerl.run.session import Session
from purerl.store import checkpoints, policy, provenance
from purerl.store.checkpoints import Checkpoint
from purerl.store.folder import RunFolder
from purerl.store.saved import open_saved


def new_session(config: Config) -> Session:
    """With the parameters of `init_from`, if there are any. Nothing is written."""
    with _opening(config) as session:
        _start(session)
    return session


def restored_session(
    config: Config, folder: RunFolder, envs: Environments | None = None
) -> Session:
    """A new one if the folder has never had a checkpoint. Nothing is written."""
    with _opening(config, envs) as session:
        session.folder = folder
        if checkpoints.paths(folder):
            checkpoints.open_newest(folder, lambda checkpoint: _restore(session, checkpoint))
        elif folder.was_saved:
            raise InputError(
                f"The checkpoints of {folder.path} are gone, so it cannot go on. To repeat the "
                "run, train its config.yaml."
            )
        else:
            _start(session)
    return session


@contextlib.contextmanager
def _opening(config: Config, shared: Environments | None = None) -> Iterator[Session]:
    session = Session(config, shared)
    with contextlib.ExitStack() as on_error:
        if shared is None:
            on_error.push(session.envs)
        yield session
        session.envs.rehearse(session.config)
        on_error.pop_all()


def _start(session: Session) -> None:
    config, spec = session.config, session.envs.train.spec
    saved = open_saved(config.init_from) if config.init_from else None
    if saved and saved.spec != spec:
        with contextlib.suppress(InputError):  # other spaces will do, if the parameters fit them
            session.build(config, session.envs, saved.spec)
    if saved:
        policy.refuse_other_units(saved.spec, session.envs.train.spec, config.init_from)
    session.state = session.trainer.init(seeds.key_for(config.seed, seeds.TRAINING))
    if saved:
        train = policy.adopt(session.train_state(), saved.arrays, config.init_from)
        state = session.state.replace(train=train)
        session.state = session.trainer.devices.place(state, session.envs.train.pure)


def _restore(session: Session, checkpoint: Checkpoint) -> None:
    config = session.config
    provenance.refuse_other_task(session.folder, config)
    if changed := edits(checkpoint.config, config):
        raise InputError(
            f"{session.folder.config} has been edited: {changed}. That cannot change within a "
            "run. Undo it, or start a new run from this one with init_from."
        )
    if checkpoint.spec != session.envs.train.spec:
        session.build(config, session.envs, checkpoint.spec)
    progress, best = checkpoint.progress(Progress.from_json), checkpoint.best(config.agent)
    key = seeds.key_for(config.seed, seeds.TRAINING)
    session.state = checkpoint.loop_state(session.trainer, key, not config.checkpoint.replay)
    session.best_is_in_doubt = True
    session.best, session.progress, session.checkpoint = best, progress, checkpoint.path
