"""The processor time that the vLLM plugin adds to a step: `vllm_hooks.py`, where vLLM is installed.

Two runs of a real server differ by more than the plugin costs. So this runs its hooks, and its sending threads, on a
scheduler, a model and a frontend that do nothing, and takes away the time of the same calls without it.
"""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sink import sink
from stepwatch import Frontend, Loop, Rank
from stepwatch.vllm._frontend import FrontendWatch
from stepwatch.vllm._scheduler import SchedulerWatch
from stepwatch.vllm._worker import WorkerWatch
from vllm.distributed import parallel_state

LAYERS = 30
STEPS = 400

Step = Callable[[], object]


def nothing(*_: Any) -> None:
    return None


def module(forward: Step, **children: Any) -> Any:
    made = torch.nn.Module()
    made.forward = forward
    for name, child in children.items():
        made.add_module(name, child)
    return made


def rank_step(rows: int, watched: bool) -> Step:
    communicator = SimpleNamespace(all_reduce=nothing, all_gather=nothing)
    parallel_state._TP = SimpleNamespace(world_size=2, use_custom_op_call=True, device_communicator=communicator)

    def reduce() -> None:
        communicator.all_reduce()

    def layer() -> Any:
        mixer = module(reduce)
        mlp = module(reduce)
        return module(lambda: (mixer(), mlp()), self_attn=mixer, mlp=mlp)

    layers = torch.nn.ModuleList(layer() for _ in range(LAYERS))
    model = module(lambda: [each() for each in layers], layers=layers)
    model.compute_logits = lambda: communicator.all_gather()
    model_config = SimpleNamespace(hf_text_config=SimpleNamespace(num_hidden_layers=LAYERS), runner_type="generate")
    worker = SimpleNamespace(
        vllm_config=SimpleNamespace(model_config=model_config, compilation_config=SimpleNamespace(mode=0)),
        get_model=lambda: model,
        execute_model=lambda _: nothing(model()),
        sample_tokens=lambda: model.compute_logits(),
    )
    if watched:
        reporters.append(rank := Rank(0, 2))
        watch = WorkerWatch(worker, rank)
        watch.attach_steps()
        watch.attach_profile(on_cpu=True)
    scheduled = SimpleNamespace(stepwatch_step=1)
    return lambda: (worker.execute_model(scheduled), worker.sample_tokens())


def keys(rows: int) -> list[str]:
    return [f"chatcmpl-{row:016x}-01234567" for row in range(rows)]


def loop_step(rows: int, watched: bool) -> Step:
    request = SimpleNamespace(num_computed_tokens=200, num_tokens=200, num_prompt_tokens=100)
    scheduled = SimpleNamespace(
        total_num_scheduled_tokens=rows,
        num_scheduled_tokens=dict.fromkeys(keys(rows), 1),
        preempted_req_ids=None,
        scheduled_new_reqs=[],
    )
    scheduler = SimpleNamespace(
        schedule=lambda: scheduled,
        update_from_output=nothing,
        shutdown=nothing,
        get_request_counts=lambda: (rows, 0),
        requests=dict.fromkeys(keys(rows), request),
        kv_cache_manager=SimpleNamespace(usage=0.5),
        prefill_kv_stopped=False,
        max_num_active_reqs=1024,
    )
    if watched:
        reporters.append(loop := Loop())
        SchedulerWatch(scheduler, loop).attach()
    return lambda: scheduler.update_from_output(scheduler.schedule())


def frontend_step(rows: int, watched: bool) -> Step:
    methods = dict.fromkeys(["add_request", "process_outputs", "abort_requests", "propagate_error"], nothing)
    processor = SimpleNamespace(request_states=dict.fromkeys(keys(rows), SimpleNamespace(prompt_len=100)), **methods)
    if watched:
        reporters.append(frontend := Frontend())
        FrontendWatch(processor, frontend).attach(None)
    for key in keys(rows):
        processor.add_request(SimpleNamespace(request_id=key, external_req_id=key, arrival_time=time.time()))
    outputs = [SimpleNamespace(request_id=key, new_token_ids=[1]) for key in keys(rows)]
    return lambda: processor.process_outputs(outputs)


reporters: list[Rank | Loop | Frontend] = []


def us_per_step(step: Step) -> tuple[float, float]:
    """On the step's own thread and on all of the process's threads, at 200 steps a second."""
    thread_start = time.thread_time_ns()
    process_start = time.process_time_ns()
    for _ in range(STEPS):
        step()
        time.sleep(0.005)
    thread_ns = time.thread_time_ns() - thread_start
    for reporter in reporters:
        reporter.close()
    return thread_ns / STEPS / 1000, (time.process_time_ns() - process_start) / STEPS / 1000


def main() -> None:
    cases = [(rank_step, 1), (loop_step, 1), (loop_step, 64), (frontend_step, 1), (frontend_step, 64)]
    with sink():
        for make, rows in cases:
            watched = us_per_step(make(rows, True))
            bare = us_per_step(make(rows, False))
            own = watched[0] - bare[0]
            print(f"{make.__name__:14} {rows:3} rows  {watched[1] - bare[1]:5.0f} µs, {own:5.0f} on the step's thread")


if __name__ == "__main__":
    main()
