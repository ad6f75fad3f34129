"""A snapshot of a run, for the terminal and the pages."""

import math

from llm_users.plugin.master.lifecycle import Lifecycle, State, Status
from llm_users.plugin.master.run import Run
from llm_users.text.wording import load_of, load_of_window, loads_of_tenants


def status_of(life: Lifecycle, run: Run | None) -> Status:
    began = run is not None and run.life is life
    if run is None or not began or not run.running:
        return Status(
            state=life.state, details=life.details, began=began, ending=life.ending, problem=life.problem
        )
    schedule, budget, now = run.schedule, run.workers.budget, run.now()
    phase = schedule.phase_at(max(now, schedule.start))
    load = None if phase is None else load_of_window(phase)
    if run.info.shape:
        load, phase = f"the shape {run.info.shape}", None
    elif phase and run.config.has_only_tenants:
        load, phase = loads_of_tenants(run.config.workload.tenants), None
    elif phase and phase.closed_loop and phase.stage is None and run.users is not None:
        load = load_of("users", run.users)
    ends = {
        State.WARMING_UP: schedule.measured_from,
        State.RUNNING: schedule.end,
        State.DRAINING: run.drain_ends,
    }.get(life.state, math.inf)
    return Status(
        state=life.state,
        details=life.details,
        began=True,
        load=load,
        phase=phase,
        stage=None if phase is None or phase.stage is None else phase.stage + 1,
        stages=len(run.config.load.stages) or None,
        seconds_left=None if ends == math.inf or life.details else max(ends - now, 0),
        requests_left=budget.left if budget else None,
        in_flight=run.in_flight,
        waiting_for=[worker.name for worker in run.awaited] if life.state is State.DRAINING else [],
        ending=life.ending,
        problem=life.problem,
    )
