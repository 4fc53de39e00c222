//! The start-up self-test of the GPUs: the clock, the collectives, and then each operation of the model.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clock::{Stamp, Timer};
use super::driver::{Buffer, FREE_THE_CARD, Module, Result};
use super::group::GroupState;
use super::options::CudaOptions;
use super::pass::{experts_source, model_source};
use super::rank::Group;
use crate::backend::self_test::{Report, compare_with_cpu, on_ranks};
use crate::backend::{BackendError, RankGroup};
use crate::model::Config;

/// Entries from each rank. It is more than ranks on one GPU exchange at a time, so that splitting a message is tested.
const COLLECTIVE_ENTRIES: usize = 70_000;
const SPIN: Duration = Duration::from_millis(2);

/// Tests the GPUs for a model whose ranks have the shape `shard`, and notes each check that passes in `report`.
pub fn self_test(shard: &Config, options: &CudaOptions, report: &mut Report) -> Result {
    let state = Arc::new(GroupState::open(options)?);
    let ranks = state.gpus.len();
    // The model needs these same kernels, so compiling them is not counted in the self-test's time.
    for gpu in &state.gpus {
        Module::load(gpu, &model_source(shard), options.kernel_cache.as_deref())?;
        if shard.experts.is_some() {
            Module::load(gpu, &experts_source(), options.kernel_cache.as_deref())?;
        }
    }
    let started = Instant::now();
    let mut run = || {
        let tick = on_each_card(&state, check_clock).map(|ticks| ticks.into_iter().max().unwrap_or_default());
        report.timer_tick_ns = tick.as_ref().ok().copied();
        report.note("the clock", tick.map(|ns| format!("a tick of {ns} ns")))?;
        if ranks > 1 {
            let checked = on_each_card(&state, check_collectives);
            report.note(
                "the collectives",
                checked.map(|_| format!("an all-reduce and an all-gather over {ranks} ranks are exact")),
            )?;
        }
        let group_for = |model| Ok(Arc::new(Group { state: Arc::clone(&state), model }) as Arc<dyn RankGroup>);
        compare_with_cpu(shard, ranks, group_for, report)
    };
    run().map_err(BackendError::Fatal)?;
    report.self_test_seconds = Some(started.elapsed().as_secs_f64());
    Ok(())
}

fn on_each_card<T: Send + 'static>(
    state: &Arc<GroupState>,
    check: fn(&GroupState, usize) -> Result<T>,
) -> Result<Vec<T>> {
    let for_ranks = Arc::clone(state);
    on_ranks(
        state.gpus.len(),
        || state.abort(),
        move |rank| {
            for_ranks.gpus[rank].context().bind_to_thread()?;
            check(&for_ranks, rank)
        },
    )
}

/// Checks the GPU's clock against the host's, and returns its resolution in nanoseconds.
fn check_clock(state: &GroupState, rank: usize) -> Result<u64> {
    let gpu = &state.gpus[rank];
    let timer = Timer::new(gpu, state.options.kernel_cache.as_deref())?;
    let tick = timer.tick_ns()?.ok_or_else(|| BackendError::Fatal("it stands still or goes back".to_owned()))?;

    let readings = Buffer::<u64>::zeroed(gpu, 2, FREE_THE_CARD)?;
    let started = Instant::now();
    // SAFETY: `readings` waits for the stream when it is dropped.
    unsafe {
        timer.spin(Stamp::timing(readings.span(0, 1)), SPIN)?;
        timer.record(Stamp::timing(readings.span(1, 1)))?;
    }
    let readings = readings.read()?;
    let on_host = started.elapsed();
    let on_device = Duration::from_nanos(readings[1].saturating_sub(readings[0]));
    // The two clocks differ a little in rate, and each reading may be a tick early.
    if on_device < SPIN || on_device > on_host.mul_f64(1.1) + Duration::from_nanos(tick) {
        return Err(BackendError::Fatal(format!(
            "a wait of {SPIN:?} took {on_device:?} by it, and {on_host:?} by the host's"
        )));
    }
    Ok(tick)
}

fn check_collectives(state: &GroupState, rank: usize) -> Result {
    let collectives = state.collectives.as_ref().expect("there are several ranks");
    let ranks = state.gpus.len();
    // Small whole numbers, whose sums are exact in any order.
    let entry = |rank: usize, index: usize| ((rank + 1) * (index % 101)) as f32;
    let part = |rank| (0..COLLECTIVE_ENTRIES).map(move |index| entry(rank, index));
    let own_alone = (0..ranks).flat_map(|other| part(other).map(move |entry| if other == rank { entry } else { -1.0 }));
    let sums = Buffer::holding(&state.gpus[rank], &part(rank).collect::<Vec<_>>(), FREE_THE_CARD)?;
    let parts = Buffer::holding(&state.gpus[rank], &own_alone.collect::<Vec<_>>(), FREE_THE_CARD)?;

    let exchange = || {
        state.rendezvous.wait()?;
        collectives.connect(rank)?;
        collectives.all_reduce(rank, &sums, COLLECTIVE_ENTRIES)?;
        collectives.all_gather(rank, &parts, COLLECTIVE_ENTRIES)?;
        state.wait_for_stream(rank)
    };
    // Dropping the buffers waits for the stream, and so perhaps for the other ranks.
    exchange().inspect_err(|_| state.abort())?;

    let wrong = |which| Err(BackendError::Fatal(format!("the {which} gave rank {rank} wrong numbers")));
    if !sums
        .read()?
        .into_iter()
        .eq((0..COLLECTIVE_ENTRIES).map(|index| (0..ranks).map(|rank| entry(rank, index)).sum::<f32>()))
    {
        return wrong("all-reduce");
    }
    if !parts.read()?.into_iter().eq((0..ranks).flat_map(part)) {
        return wrong("all-gather");
    }
    Ok(())
}
