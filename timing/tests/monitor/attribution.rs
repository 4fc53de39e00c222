//! The merge, the critical path, and who is blamed.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use stepwatch_timing::{Activity, DecodeStepTiming, Phase, StepClock, StepKind, StepReport, Timeline};

use crate::rig::*;
use crate::scrape::Scrape;

#[test]
fn the_max_merge_counts_a_slow_rank_twice_and_the_critical_path_once() {
    let mut rig = Rig::new(4);
    let step = rig.run(1, slow(2, Phase::Mlp, 300 * US));

    let merged = step.timing.profile.unwrap();
    assert_eq!((merged.mlp_ns, merged.nccl_ns, merged.linear_attn_ns), (800 * US, 650 * US, 500 * US));
    let DecodeStepTiming { prep_ns, forward_ns, slowest_rank_ns, tp_barrier_ns, logits_ns, sample_ns, .. } =
        step.timing;
    assert_eq!((forward_ns, slowest_rank_ns, tp_barrier_ns), (1_655 * US, 1_650 * US, BARRIER));
    assert_eq!((prep_ns, logits_ns, sample_ns), (PREP, TRANSFER, SAMPLE));

    let path: Vec<String> = step.critical_path.iter().map(|(part, ns)| format!("{part} {}", ns / US)).collect();
    assert_eq!(
        path.join(", "),
        "embed 100, full_attn 100, linear_attn 500, mlp 800, nccl 50, lm_head 100, \
         prep 30, barrier 5, logits 10, sample 20, draft 0, other 7"
    );
    let waits: Vec<_> = step.ranks.iter().map(|rank| (rank.wait_ns / US, rank.blame_ns / US)).collect();
    assert_eq!(waits, [(600, 0), (600, 0), (0, 600), (600, 0)]);

    let scrape = Scrape::of(&rig.monitor);
    assert_eq!(scrape.ns("critical_path_seconds_total"), scrape.ns("step_seconds_sum kind=decode batch=1"));
    for (query, us) in [
        ("phase_max_seconds_sum kind=decode phase=nccl", 650),
        ("delta_phase_max_seconds_sum kind=decode phase=conv", 100),
        ("step_stage_seconds_sum stage=forward", 1_655),
        ("step_stage_seconds_sum stage=sample", 20),
        ("slowest_rank_seconds_sum", 1_650),
        ("tp_barrier_seconds_sum", 5),
        ("critical_path_seconds_total phase=nccl", 50),
        ("critical_path_excess_seconds_total", 0),
        ("rank_phase_seconds_total rank=2 phase=mlp", 800),
        ("rank_phase_seconds_total rank=0", 1_650),
        ("rank_wait_seconds_total rank=3", 600),
        ("rank_blame_seconds_total rank=2", 600),
        ("recent_seconds_sum series=mlp", 800),
        ("recent_seconds_sum series=tp_barrier", 5),
    ] {
        assert_eq!(scrape.ns(query), us * US, "{query}");
    }
}

#[test]
fn a_slow_rank_is_named_with_its_phase_whichever_it_is() {
    let computing = Phase::all().filter(|phase| ![Phase::Nccl, Phase::LinearAttn].contains(phase));
    for (phase, rank) in computing.zip((0..3).cycle()) {
        let mut rig = Rig::new(3);
        rig.run(12, slow(rank, phase, if phase == Phase::Mlp { 300 } else { 600 } * US));
        assert_eq!(rig.monitor.overview().finding(), format!("rank {rank} is 1.6× slower, in {phase}"));
        let scrape = Scrape::of(&rig.monitor);
        assert_eq!(scrape.ns(&format!("rank_blame_seconds_total rank={rank}")), 12 * 600 * US);
        assert_eq!(scrape.ns("rank_blame_seconds_total"), 12 * 600 * US);
        assert!((scrape.get(&format!("rank_speed_ratio rank={rank}")) * 1.6 - 1.0).abs() < 0.01);
    }
}

#[test]
fn a_delay_across_deltanet_names_the_whole_mixer() {
    let mut rig = Rig::new(2);
    rig.run(12, |place| if place.rank == 1 && Phase::DELTA.contains(&place.phase) { 200 * US } else { 0 });
    assert_eq!(rig.monitor.overview().finding(), "rank 1 is 2.0× slower, in linear_attn");
}

/// Every rank's totals are the same here, so only a minimum for each collective finds the transfer.
#[test]
fn a_delay_that_rotates_within_a_step_is_waiting_and_not_transfer() {
    let mut rig = Rig::new(2);
    let step = rig.run(12, |place| if [(0, 2), (1, 4)].contains(&(place.rank, place.stretch)) { 400 * US } else { 0 });
    assert_eq!(["nccl", "mlp"].map(|part| step.critical_path.get(part)), [5 * TRANSFER, 1_000 * US]);
    assert!(step.ranks.iter().all(|rank| (rank.wait_ns, rank.blame_ns) == (400 * US, 400 * US)));
    assert_eq!(rig.monitor.overview().finding(), "no rank is a straggler");
}

#[test]
fn a_delay_that_rotates_between_steps_is_blamed_on_each_rank_in_turn() {
    let mut rig = Rig::new(4);
    for rank in (0..4).cycle().take(16) {
        let step = rig.run(1, slow(rank, Phase::FullAttn, 900 * US));
        let blamed: Vec<_> = step.ranks.iter().filter(|own| own.blame_ns > 0).map(|own| own.rank).collect();
        assert_eq!(blamed, [rank]);
    }
    assert_eq!(Scrape::of(&rig.monitor).get("rank_speed_ratio"), 4.0);
}

#[test]
fn the_last_rank_is_blamed_only_for_its_lag_behind_the_second_last() {
    let step = Rig::new(3).run(1, |place| if place.phase == Phase::Embed { [0, 70, 50][place.rank] } else { 0 });
    let waits: Vec<_> = step.ranks.iter().map(|rank| (rank.wait_ns, rank.blame_ns)).collect();
    assert_eq!(waits, [(70, 0), (0, 20), (20, 0)]);
}

#[test]
fn a_healthy_run_names_nobody_despite_jitter_and_a_hiccup() {
    let mut rig = Rig::new(4);
    assert_eq!(rig.monitor.overview().finding(), "no steps in the last minute");
    rig.run(1, slow(1, Phase::Embed, 50_000 * US));
    assert!(!rig.monitor.overview().finding().contains("rank 1"));
    for step in 0..40 {
        rig.run(1, |place| (place.rank * 7 + place.stretch * 13 + step * 5) as u64 % 20 * US);
    }
    assert_eq!(rig.monitor.overview().finding(), "no rank is a straggler");
    assert!(Scrape::of(&rig.monitor).get("rank_speed_ratio rank=1") > 0.9);
}

#[test]
fn hidden_prep_is_off_the_path_and_excess_is_counted_and_not_scaled_away() {
    let mut rig = Rig::new(2);
    let (mut report, timelines) = rig.reports(healthy);
    report.prep_hidden = true;
    report.wall_ns = report.round_trip_ns - 3 * US;
    rig.send((report, timelines));

    let step = rig.monitor.recent_steps(1).remove(0);
    assert_eq!(step.timing.prep_ns, PREP);
    assert_eq!(["prep", "other", "mlp"].map(|part| step.critical_path.get(part)), [0, 0, 2 * PHASE]);
    assert_eq!(Scrape::of(&rig.monitor).ns("critical_path_excess_seconds_total"), 3 * US);
}

#[test]
fn the_barrier_saturates_when_a_rank_began_before_the_previous_step_ended() {
    let mut rig = Rig::new(2);
    let (mut report, timelines) = rig.reports(healthy);
    report.round_trip_ns /= 2;
    rig.send((report, timelines));
    let timing = rig.monitor.recent_steps(1)[0].timing;
    assert!(timing.forward_ns < timing.slowest_rank_ns && timing.tp_barrier_ns == 0);
}

#[test]
fn without_profiling_the_six_times_remain_and_nobody_is_judged() {
    let mut rig = Rig::new(2);
    rig.profiling = false;
    let step = rig.run(12, slow(1, Phase::Mlp, 300 * US));
    assert_eq!((step.timing.profile, step.timing.slowest_rank_ns), (None, 1_650 * US));
    assert_eq!(step.critical_path.get("other"), 1_650 * US + APPLY);
    let scrape = Scrape::of(&rig.monitor);
    assert_eq!((scrape.get("phase_max_seconds_count"), scrape.get("rank_speed_ratio")), (0.0, 2.0));
    assert_eq!(rig.monitor.overview().finding(), "a decode step takes 1.72 ms");
}

#[test]
fn ranks_that_disagree_about_their_collectives_are_not_paired_up() {
    let rig = Rig::new(2);
    let mut first = Timeline::new(true);
    let mut second = Timeline::new(true);
    [(Phase::Mlp, 10), (Phase::Nccl, 90)].into_iter().for_each(|(phase, ns)| first.add(phase, ns));
    second.add(Phase::Mlp, 70);
    second.add(Activity::Gather, 5);
    rig.send((rig.next, vec![first, second]));
    let step = rig.monitor.recent_steps(1).remove(0);
    assert_eq!(["mlp", "nccl"].map(|part| step.critical_path.get(part)), [10, 90]);
    assert!(step.ranks.iter().all(|rank| rank.wait_ns + rank.blame_ns == 0));
}

#[test]
fn sampling_in_the_step_loop_is_not_taken_out_of_the_forward() {
    let mut rig = Rig::new(1);
    let (mut report, timelines) = rig.reports(healthy);
    report.host_logits_ns = 2 * US;
    report.host_sample_ns = 3 * US;
    rig.send((report, timelines));
    let step = rig.monitor.recent_steps(1).remove(0);
    let expected = [TRANSFER + 2 * US, SAMPLE + 3 * US, BARRIER, APPLY - 5 * US];
    assert_eq!(["logits", "sample", "barrier", "other"].map(|part| step.critical_path.get(part)), expected);
}

#[test]
fn a_step_loop_can_fill_record_and_clear_its_own_holder() {
    let mut rig = Rig::new(2);
    DecodeStepTiming::current().borrow_mut().prep_ns = 111;
    // Joining other steps on this thread neither reads nor disturbs what is in the holder.
    assert_eq!(rig.run(1, healthy).timing.prep_ns, PREP);
    DecodeStepTiming::current().borrow_mut().forward_ns = 222;

    rig.monitor.steps().record_current(StepReport::new(1, StepKind::Decode, 1, 1));
    assert_eq!(*DecodeStepTiming::current().borrow(), DecodeStepTiming::new());
    let expected = DecodeStepTiming { prep_ns: 111, forward_ns: 222, ..DecodeStepTiming::new() };
    assert_eq!(rig.monitor.recent_steps(1)[0].timing, expected);
}

#[test]
fn a_step_clock_gives_each_stage_its_own_stretch() {
    let rig = Rig::new(1);
    let steps = rig.monitor.steps();
    let mut clock = steps.start(rig.next);
    let stages = [StepClock::dispatched, StepClock::replied, StepClock::extracted_logits, StepClock::sampled];
    for (end_stage, ms) in stages.into_iter().zip(1..) {
        std::thread::sleep(std::time::Duration::from_millis(ms));
        end_stage(&mut clock);
    }
    assert!(Scrape::of(&rig.monitor).get("current_step_age_seconds") >= 0.01);
    clock.finish();
    assert_eq!(Scrape::of(&rig.monitor).get("current_step_age_seconds"), 0.0);

    rig.monitor.rank(0).record(0, &mut Timeline::new(true));
    let step = rig.monitor.recent_steps(1).remove(0);
    let times = [step.timing.prep_ns, step.timing.forward_ns, step.timing.logits_ns, step.timing.sample_ns];
    assert!(times.into_iter().zip(1..).all(|(ns, ms)| ns >= ms * 1_000 * US), "{times:?}");
    assert!(times.iter().sum::<u64>() <= step.wall_ns);
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_delays_leave_a_path_that_adds_up_and_the_true_transfer(
        delays in prop::collection::vec(prop::array::uniform6(0..500 * US), 1..=8),
    ) {
        let step = Rig::new(delays.len()).run(1, |place| delays[place.rank][place.stretch]);
        let path = step.critical_path;
        prop_assert_eq!((path.total_ns(), path.get("nccl"), path.get("logits")), (step.wall_ns, 5 * TRANSFER, TRANSFER));

        // Whatever part of the path a rank did not compute itself, it waited for.
        let computed: u64 = path.iter().take(6).map(|(_, ns)| ns).sum::<u64>() - path.get("nccl");
        for rank in &step.ranks {
            prop_assert_eq!(rank.forward_ns - rank.profile.unwrap().nccl_ns + rank.wait_ns, computed);
        }
    }
}
