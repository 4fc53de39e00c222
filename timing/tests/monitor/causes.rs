//! Requests' parts and causes, on steps whose times are made up.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use stepwatch_timing::{
    Activity, Cause, Monitor, Outcome, Part, Phase, RequestInfo, RequestLog, RequestRecord, StepKind, StepReport,
    Timeline,
};

use crate::rig::*;
use crate::scene::*;
use crate::scrape::Scrape;

#[test]
fn its_own_work_at_the_baseline_speed_is_a_long_prompt_or_answer() {
    for (earlier_prefills, speed) in [(5, "at the baseline speed"), (0, "in steps of a shape that has no baseline yet")]
    {
        let mut scene = Scene::new(1, &["ttft<20ms@99%"]);
        (0..earlier_prefills).for_each(|_| scene.step(Part::Queued, 0, 1_000, healthy));
        scene.end(Outcome::Invalid);
        let explanation = format!(
            "Its first token took 61.2 ms, against an SLO of 20.0 ms: \
             prefilling its 1000 uncached prompt tokens took 51.1 ms, {speed}."
        );
        scene.wait(Part::QueuedBatch, 9, healthy).prefill(1_000, 0).expect(Cause::LongPrompt, &explanation);
    }
    Scene::new(1, &["e2e<50ms@99%"]).prefill(10, 0).decode(100, 1, healthy).expect(
        Cause::LongAnswer,
        "It took 114 ms, against an SLO of 50.0 ms: decoding its 101 tokens took 112 ms, at the baseline speed.",
    );
}

#[test]
fn what_tipped_a_request_over_is_the_cause_though_its_own_work_was_larger() {
    Scene::new(1, &["ttft<55ms@99%"]).wait(Part::QueuedBatch, 9, healthy).prefill(1_000, 0).expect(
        Cause::BatchFull,
        "Its first token took 61.2 ms, against an SLO of 55.0 ms: it waited 10.1 ms for a place in the full batch.",
    );
}

#[test]
fn a_step_that_it_shared_with_a_long_prompt_counts_whole_but_is_not_its_fault() {
    let record = Scene::new(1, &["ttft<20ms@99%"]).prefill(10, 990).expect(
        Cause::OtherPrompts,
        "Its first token took 51.1 ms, against an SLO of 20.0 ms: \
         it lost 50.6 ms while steps prefilled 990 tokens of other requests' prompts.",
    );
    assert_eq!(record.parts[Part::Prefill], record.e2e_ns);
}

#[test]
fn itl_is_explained_by_its_longest_gap_alone_and_the_stall_shows_among_the_slow_steps() {
    let mut scene = Scene::new(1, &["itl<10ms@99%"]);
    scene.wait(Part::QueuedBatch, 200, healthy).prefill(10, 0).decode(20, 1, healthy);
    scene.step(Part::BesidePrefill, 1, 400, healthy);
    let record = scene.token().decode(20, 1, healthy).expect(
        Cause::OtherPrompts,
        "Its longest wait between tokens was 21.1 ms, against an SLO of 10.0 ms: \
         it lost 20.0 ms while steps prefilled 400 tokens of other requests' prompts.",
    );
    assert_eq!(record.max_itl_ns, Some(record.parts[Part::BesidePrefill]));
    let overview = serde_json::to_value(scene.rig.monitor.overview()).unwrap();
    assert_eq!(overview["slowest"][0]["cause"], "prefilling 400 prompt tokens held up 1 decoding request for 20.0 ms");
}

#[test]
fn waiting_for_pages_and_preemption_both_mean_a_full_pool() {
    Scene::new(1, &["ttft<20ms@99%"]).wait(Part::QueuedMemory, 50, healthy).prefill(10, 0).expect(
        Cause::KvFull,
        "Its first token took 57.7 ms, against an SLO of 20.0 ms: it waited 56.1 ms for room in the full KV cache.",
    );
    Scene::new(1, &["tpot<3ms@99%"]).prefill(10, 0).wait(Part::Preempted, 50, healthy).decode(10, 1, healthy).expect(
        Cause::KvFull,
        "Its tokens took 6.73 ms each, against an SLO of 3.00 ms: \
         it lost 56.1 ms because the KV cache was full and it was preempted.",
    );
}

#[test]
fn a_large_batch_never_seen_before_is_heavy_and_not_slow() {
    for slo in ["tpot<3ms@99%", "itl<3ms@99%", "e2e<100ms@99%"] {
        let mut scene = Scene::new(1, &[slo]);
        scene.prefill(10, 0).rig.next.decode_context = 64 * 300;
        let record = scene.decode(40, 64, healthy).end(Outcome::Length);
        assert_eq!(record.cause, Some(Cause::HeavySteps), "{slo}");
        assert!(
            record.explanation.ends_with("each, which is the baseline for 64 rows with 300 tokens of context."),
            "{record:?}"
        );
    }
}

#[test]
fn a_slow_rank_is_named_with_its_phase_and_two_are_both_named() {
    let record = Scene::new(4, &["tpot<2ms@99%"]).prefill(10, 0).decode(20, 1, slow(2, Phase::Mlp, MS)).expect(
        Cause::SlowRank,
        "Its tokens took 3.12 ms each, against an SLO of 2.00 ms: \
         it lost 40.0 ms because rank 2 was slow in mlp, and steps took 2.8× the baseline.",
    );
    assert_eq!((record.rank, record.phase.as_deref()), (Some(2), Some("mlp")));

    let both = |place| slow(1, Phase::Mlp, 2 * MS)(place) + slow(3, Phase::DeltaConv, 3 * MS)(place);
    let mut scene = Scene::new(4, &["tpot<2ms@99%"]);
    let record = scene.prefill(10, 0).decode(20, 1, both).end(Outcome::Stop);
    assert_eq!(record.cause, Some(Cause::SlowRank));
    assert!(record.explanation.contains("rank 1 was slow in mlp and rank 3 was slow in delta_conv"), "{record:?}");
    let finding = "rank 1 is 5.0× slower, in mlp; rank 3 is 4.0× slower, in delta_conv";
    assert_eq!(scene.rig.monitor.overview().finding(), finding);
}

#[test]
fn steps_that_are_slow_on_all_ranks_name_the_part_that_grew() {
    let record =
        Scene::new(2, &["tpot<2ms@99%"]).prefill(10, 0).decode(20, 1, everywhere(Phase::LmHead, 2 * MS)).expect(
            Cause::SlowSteps,
            "Its tokens took 3.12 ms each, against an SLO of 2.00 ms: \
         it lost 40.0 ms because lm_head was slower than the baseline, and steps took 2.8× the baseline.",
        );
    assert_eq!((record.rank, record.phase.as_deref()), (None, Some("lm_head")));
}

#[test]
fn a_queue_that_only_slow_steps_made_too_long_is_their_symptom() {
    let cause = |slo, delay_ns| {
        let mut scene = Scene::new(2, &[slo]);
        scene.wait(Part::QueuedBatch, 40, slow(1, Phase::Embed, delay_ns)).prefill(10, 0).end(Outcome::Stop).cause
    };
    assert_eq!(cause("ttft<60ms@99%", 900 * US), Some(Cause::SlowRank));
    assert_eq!(cause("ttft<20ms@99%", 900 * US), Some(Cause::BatchFull));
    assert_eq!(cause("ttft<20ms@99%", 5 * MS), Some(Cause::SlowRank));
}

#[test]
fn a_measured_wait_is_not_overruled_by_steps_that_only_seem_slow() {
    let mut scene = Scene::new(1, &["ttft<60ms@99%"]);
    let record = scene.wait(Part::QueuedBatch, 40, everywhere(Phase::LmHead, 5 * MS)).prefill(10, 0).end(Outcome::Stop);
    assert_eq!(record.cause, Some(Cause::BatchFull), "{record:?}");
}

#[test]
fn a_freeze_in_a_shape_that_has_never_run_is_not_called_the_baseline() {
    let mut scene = Scene::new(1, &["e2e<2s@99%"]);
    scene.prefill(10, 0).decode(1, 4, everywhere(Phase::LmHead, 3_000 * MS)).decode(2, 4, healthy).expect(
        Cause::Unknown,
        "It took 3.01 s, against an SLO of 2.00 s: \
         3.00 s went in decode, in steps of a shape that has no baseline yet, and the evidence names no cause.",
    );
}

#[test]
fn a_rank_is_not_blamed_for_waiting_in_a_collective_that_cannot_be_seen() {
    for ranks in [1, 4] {
        let monitor = Monitor::new(ranks, config(&["tpot<50ms@99%"])).unwrap();
        let mut report = StepReport::new(0, StepKind::Decode, 1, 1);
        for (steps, late_ms) in [(50, 0), (20, 45)] {
            let mut log = monitor.request(report.started);
            log.token(report.started);
            for _ in 0..steps {
                for rank in 0..ranks {
                    let mut timeline = Timeline::new(true);
                    timeline.add(Activity::Forward, (19 + if rank == 2 { 0 } else { late_ms }) * MS);
                    timeline.add(Phase::LmHead, MS);
                    monitor.rank(rank).record(report.step, &mut timeline);
                }
                report.wall_ns = (20 + late_ms) * MS;
                report.round_trip_ns = report.wall_ns;
                monitor.steps().record(report);
                report.step += 1;
                report.started += Duration::from_nanos(report.wall_ns);
                log.token(report.started);
            }
            log.finish(Outcome::Stop, report.started);
        }
        let record = monitor.recent_requests(1).remove(0);
        assert_eq!((record.cause, record.rank), (Some(Cause::SlowSteps), None), "{record:?}");
        assert!(record.explanation.contains("the forward pass was slower than the baseline"), "{record:?}");
    }
}

#[test]
fn tokens_that_are_delivered_together_have_one_gap() {
    let mut scene = Scene::new(1, &["itl<1ms@99%"]);
    scene.prefill(10, 0);
    (0..19).for_each(|_| _ = scene.decode(1, 1, healthy).token().token());
    assert_eq!(scene.end(Outcome::Stop).output_tokens, 58);
    assert_eq!(Scrape::of(&scene.rig.monitor).slo("itl"), (0, 19));
}

#[test]
fn a_restart_a_refusal_and_a_failure_each_say_so() {
    let mut scene = Scene::new(1, &["e2e<50ms@99%"]);
    scene.prefill(10, 0);
    scene.log.enter(Part::Restart, scene.rig.next.started);
    scene.rig.next.started += Duration::from_millis(300);
    scene.token().expect(
        Cause::Restart,
        "It took 302 ms, against an SLO of 50.0 ms: it lost 300 ms because a rank failed and the ranks were rebuilt.",
    );

    let verdict = |record: RequestRecord| (record.missed, record.cause, record.explanation);
    let missed = vec!["e2e".to_owned()];
    let refused = "It was refused after 0.00 µs: the engine was full or not ready.".to_owned();
    assert_eq!(verdict(scene.end(Outcome::Rejected)), (missed.clone(), Some(Cause::Refused), refused));
    let failed = "It failed after 1.62 ms, 100% in prefill.".to_owned();
    assert_eq!(verdict(scene.prefill(10, 0).end(Outcome::Error)), (missed, Some(Cause::Unknown), failed));
    assert_eq!(verdict(scene.end(Outcome::Invalid)), (vec![], None, "It was found invalid after 0.00 µs.".to_owned()));
}

#[test]
fn without_evidence_the_cause_is_unknown() {
    Scene::new(1, &["tpot<1ms@99%"]).prefill(10, 0).decode(20, 1, healthy).expect(
        Cause::Unknown,
        "Its tokens took 1.12 ms each, against an SLO of 1.00 ms: \
         22.4 ms went in decode at the baseline speed, and the evidence names no cause.",
    );
    let record = Scene::new(1, &["ttft<20ms@99%"]).wait(Part::Queued, 50, healthy).prefill(10, 0).end(Outcome::Stop);
    assert_eq!(record.cause, Some(Cause::Unknown));

    // An engine that reports no steps.
    let monitor = Monitor::new(1, config(&["ttft<20ms@99%"])).unwrap();
    let arrived = Instant::now();
    let at = |ms| arrived + Duration::from_millis(ms);
    let mut log = monitor.request(arrived);
    log.admitted(at(3), 900, 0);
    log.token(at(70));
    log.token(at(75));
    log.finish(Outcome::Stop, at(75));
    let record = monitor.recent_requests(1).remove(0);
    assert_eq!([Part::Queued, Part::Prefill, Part::Decode].map(|part| record.parts[part] / MS), [3, 67, 5]);
    assert_eq!(record.cause, Some(Cause::Unknown));
}

#[test]
fn each_miss_has_its_own_cause_and_the_worst_speaks_for_the_request() {
    let mut scene = Scene::new(2, &["ttft<40ms@99%", "tpot<2ms@99%", "ttft<1s@99.9%", "ttft<50ms@99.5%"]);
    let record = scene.prefill(1_000, 0).decode(10, 1, slow(1, Phase::Mlp, 2 * MS)).end(Outcome::Stop);
    assert_eq!(
        (record.missed.join(" "), record.cause),
        ("tpot ttft ttft<50ms@99.5%".to_owned(), Some(Cause::SlowRank))
    );
    let scrape = Scrape::of(&scene.rig.monitor);
    let misses = ["slo=ttft cause=long_prompt", "slo=tpot cause=slow_rank", "cause=long_prompt"];
    assert_eq!(misses.map(|labels| scrape.get(&format!("slo_misses_total {labels}"))), [1.0, 1.0, 2.0]);
    assert_eq!([scrape.slo("ttft"), scrape.slo("ttft<1s@99.9%")], [(0, 1), (1, 0)]);
}

#[test]
fn a_request_that_missed_nothing_has_no_cause_but_is_still_explained() {
    let mut scene = Scene::new(1, &[]);
    let record = scene.wait(Part::QueuedBatch, 500, healthy).prefill(10, 0).decode(100, 1, healthy).end(Outcome::Stop);
    assert_eq!((record.missed.len(), record.cause, record.factor), (0, None, Cause::BatchFull));
    let explanation =
        "It took 675 ms, 83% in queued_batch, 17% in decode: it waited 561 ms for a place in the full batch.";
    assert_eq!(record.explanation, explanation);
    assert_eq!(Scrape::of(&scene.rig.monitor).ns("request_part_seconds_total part=queued_batch"), 561 * MS);
    drop(scene.log);
    let overview = scene.rig.monitor.overview();
    assert_eq!(overview.finding(), "requests are queueing for 83% of their time: the batch was full (batch_full)");
}

#[test]
fn the_finding_names_the_commonest_cause_of_recent_misses() {
    let mut scene = Scene::new(1, &["ttft<20ms@99%"]);
    scene.prefill(1_000, 0).end(Outcome::Stop);
    assert_eq!(
        scene.rig.monitor.overview().finding(),
        "1 request missed an SLO in the last minute: the prompt was long (long_prompt)"
    );
    for _ in 0..2 {
        scene.prefill(10, 990).end(Outcome::Stop);
    }
    let overview = scene.rig.monitor.overview();
    assert!(overview.finding().starts_with("3 requests missed an SLO in the last minute: for 2 of them, steps"));
    assert_eq!(overview.cause(), Some(Cause::OtherPrompts));
}

#[test]
fn a_rank_that_turns_slow_is_named_within_five_seconds_however_slow_its_steps() {
    for delay_ns in [MS, 50 * MS, 700 * MS] {
        let mut rig = Rig::new(2);
        rig.run(2_100, healthy);
        let onset = rig.next.started;
        while !rig.monitor.overview().finding().starts_with("rank 1 is") {
            rig.run((100 * MS / delay_ns).max(1) as usize, slow(1, Phase::Mlp, delay_ns));
            assert!(rig.next.started - onset < Duration::from_secs(5), "a delay of {delay_ns} ns");
        }
        rig.run(2_100, healthy);
        assert_eq!(rig.monitor.overview().finding(), "no rank is a straggler");
    }
}

#[test]
fn an_id_finds_the_latest_request_with_all_its_choices_running_or_not() {
    let monitor = Monitor::new(1, config(&["ttft<1s@99%"])).unwrap();
    let now = Instant::now();
    let ago = |seconds| now - Duration::from_secs(seconds);
    let find = |id| monitor.find_request(id).map(|record| (record.outcome, record.e2e_ns / (1_000 * MS)));
    monitor.request_with(named("a"), ago(30)).finish(Outcome::Length, ago(10));
    assert_eq!(find("a"), Some(("length".into(), 20)));

    let [first, second, third] = [(); 3].map(|()| monitor.request_with(named("a"), ago(9)));
    first.finish(Outcome::Stop, ago(7));
    assert_eq!(monitor.find_request("a").unwrap().outcome, RequestRecord::RUNNING);
    assert_eq!(monitor.find_request("cmpl-a").unwrap().missed, ["ttft"]);
    second.finish(Outcome::Stop, ago(4));
    third.finish(Outcome::Stop, ago(6));
    assert_eq!([find("a"), find("cmpl-a")], [Some(("stop".into(), 5)), Some(("stop".into(), 5))]);
    assert_eq!(monitor.recent_requests(9).len(), 2);

    drop(monitor.request_with(named("dropped"), now));
    assert_eq!([find("dropped"), find("b"), find("")], [None, None, None]);
}

#[test]
fn a_request_is_explained_by_the_choice_that_failed_and_not_by_those_that_it_cancelled() {
    let monitor = Monitor::new(1, config(&[])).unwrap();
    let arrived = Instant::now();
    let [failed, cancelled] = [(); 2].map(|()| monitor.request_with(named("a"), arrived));
    failed.finish(Outcome::Error, arrived + Duration::from_secs(1));
    cancelled.finish(Outcome::Cancelled, arrived + Duration::from_secs(2));
    assert_eq!(monitor.find_request("a").unwrap().explanation, "It failed after 1.00 s, 100% in queued.");
}

#[test]
fn an_id_is_up_to_128_visible_ascii_characters() {
    for (id, is_kept) in [("<b>\"x\"/../", true), (&"x".repeat(128), true), (&"x".repeat(129), false)] {
        assert_eq!(RequestInfo::with_id(id).map(|info| info.id), is_kept.then(|| id.to_owned()));
    }
    assert!(["", "a b", "é", "a\x1b[2J"].iter().all(|id| RequestInfo::with_id(id).is_none()));
    assert_ne!(RequestInfo::default().id, RequestInfo::default().id);
}

#[test]
fn ten_thousand_requests_are_kept_and_no_miss_goes_uncounted_when_nobody_collects() {
    let monitor = Monitor::new(1, config(&["ttft<1s@99%"])).unwrap();
    (0..10_000).for_each(|_| monitor.count_refusal(Outcome::Rejected));
    let scrape = Scrape::of(&monitor);
    let dropped = scrape.get("explanations_dropped_total");
    assert!(dropped > 0.0);
    assert_eq!([scrape.get("slo_misses_total"), scrape.get("slo_misses_total cause=unknown")], [10_000.0, dropped]);

    (0..4_000).for_each(|_| monitor.count_refusal(Outcome::Invalid));
    let kept = monitor.recent_requests(usize::MAX);
    assert_eq!(
        (kept.len(), kept[5_999].outcome.as_str(), kept[6_000].outcome.as_str()),
        (10_000, "rejected", "invalid")
    );
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

    #[test]
    fn parts_add_up_whatever_an_engine_reports_and_a_record_reads_back(
        calls in prop::collection::vec((prop::option::of(prop::sample::select(&Part::ALL[..])), 0..100u64), 0..30),
        outcome in prop::sample::select(&[Outcome::Stop, Outcome::Cancelled, Outcome::Error][..]),
    ) {
        let monitor = Monitor::new(0, config(&["ttft<20ms@99%", "itl<9ms@99%", "tpot<5ms@99%", "e2e<1ms@99%"])).unwrap();
        let arrived = Instant::now();
        let at = |ms| arrived + Duration::from_millis(ms);
        let mut log = monitor.request(arrived);
        for (part, ms) in calls {
            match part {
                Some(part) => log.enter(part, at(ms)),
                None => log.token(at(ms)),
            }
        }
        log.finish(outcome, at(100));
        let record = monitor.recent_requests(1).remove(0);
        prop_assert_eq!([record.parts.total_ns(), record.e2e_ns], [100 * MS; 2]);
        prop_assert_eq!(serde_json::from_str::<RequestRecord>(&serde_json::to_string(&record).unwrap()).unwrap(), record);
    }
}

#[test]
fn a_slow_mixed_step_and_the_request_that_decoded_in_it_weigh_its_prefill_and_its_loss_alike() {
    for (delay_ms, cause, reason) in
        [(15, Cause::OtherPrompts, "prefilling 400"), (30, Cause::SlowSteps, "lm_head was")]
    {
        let mut scene = Scene::new(1, &["itl<10ms@99%"]);
        (0..10).for_each(|_| scene.step(Part::Queued, 1, 400, healthy));
        scene.prefill(10, 0).step(Part::BesidePrefill, 1, 400, everywhere(Phase::LmHead, delay_ms * MS));
        assert_eq!(scene.token().end(Outcome::Stop).cause, Some(cause));
        let overview = serde_json::to_value(scene.rig.monitor.overview()).unwrap();
        let last = scene.rig.next.step - 1;
        let slow = overview["slowest"].as_array().unwrap().iter().find(|slow| slow["slow"]["step"] == last).unwrap();
        assert!(slow["cause"].as_str().unwrap().starts_with(reason), "{slow}");
    }
}

#[test]
fn the_prompts_of_a_request_s_other_choices_are_its_own() {
    let mut scene = Scene::new(1, &["ttft<20ms@99%"]);
    let arrived = scene.rig.next.started;
    let mut choices: Vec<RequestLog> = (0..100).map(|_| scene.rig.monitor.request_with(named("a"), arrived)).collect();
    choices.iter_mut().enumerate().for_each(|(index, log)| log.admitted(arrived, if index == 0 { 10 } else { 0 }, 0));
    scene.step(Part::Queued, 0, 1_000, healthy);
    for mut log in choices {
        log.token(scene.rig.next.started);
        log.finish(Outcome::Stop, scene.rig.next.started);
    }
    assert_eq!(scene.rig.monitor.find_request("a").unwrap().cause, Some(Cause::LongPrompt));
}
