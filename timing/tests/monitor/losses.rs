//! Reports that come late, out of order or never.

use stepwatch_timing::Phase;

use crate::rig::*;
use crate::scrape::Scrape;

#[test]
fn overlapping_steps_keep_their_own_times_in_any_order_of_arrival() {
    let mut rig = Rig::new(2);
    let mut steps: Vec<_> = (1..=3).map(|n| rig.reports(slow(1, Phase::FullAttn, n * US))).collect();
    for (report, timelines) in &mut steps {
        rig.monitor.steps().record(*report);
        rig.monitor.rank(0).record(report.step, &mut timelines[0]);
    }
    assert!(rig.monitor.recent_steps(9).is_empty());
    for (report, timelines) in steps.iter_mut().rev() {
        rig.monitor.rank(1).record(report.step, &mut timelines[1]);
        rig.monitor.collect_reports();
    }
    let found: Vec<_> = rig.monitor.recent_steps(9).iter().map(|step| (step.step, step.ranks[1].blame_ns)).collect();
    assert_eq!(found, [(0, US), (1, 2 * US), (2, 3 * US)]);
    assert_eq!(Scrape::of(&rig.monitor).get("timing_dropped_total"), 0.0);
}

#[test]
fn full_channels_drop_and_count_reports_but_no_slo_event() {
    let mut config = config(&["step<1ms@99%"]);
    config.channel_capacity = 4;
    let mut rig = Rig::with(2, config);
    for _ in 0..10 {
        let reports = rig.reports(healthy);
        rig.send(reports);
    }
    let scrape = Scrape::of(&rig.monitor);
    assert_eq!((scrape.get("step_seconds_count"), scrape.get("timing_dropped_total")), (4.0, 6.0 * 3.0));
    assert_eq!(scrape.slo("step"), (0, 10));
    assert_eq!(rig.run(1, healthy).step, 10);
}

#[test]
fn a_step_that_lacks_a_rank_holds_up_no_other_and_is_counted_in_the_end() {
    let mut rig = Rig::new(3);
    let (report, mut timelines) = rig.reports(healthy);
    timelines.pop();
    rig.send((report, timelines));
    assert_eq!(rig.run(1, healthy).step, 1);
    wait_until("its three reports are counted", || Scrape::of(&rig.monitor).get("timing_dropped_total") == 3.0);
    assert_eq!(rig.monitor.recent_steps(9).len(), 1);
}

#[test]
fn a_background_collector_empties_the_channels_without_any_scrape() {
    let mut config = config(&[]);
    config.channel_capacity = 1;
    let mut rig = Rig::with(1, config);
    let reports = rig.reports(healthy);
    rig.send(reports);
    rig.monitor.collect_in_background().unwrap();
    // Each read collects too, so a second new step between two reads is the thread's doing.
    wait_until("two steps get through between reads", || {
        let before = rig.monitor.recent_steps(usize::MAX).len();
        for _ in 0..2 {
            let reports = rig.reports(healthy);
            rig.send(reports);
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        rig.monitor.recent_steps(usize::MAX).len() == before + 2
    });
}

#[test]
fn step_numbers_that_start_again_are_a_new_run_which_takes_no_report_of_the_old() {
    let mut rig = Rig::new(2);
    rig.run(2_100, healthy);
    rig.next.step = 2_101;
    let (report, mut timelines) = rig.reports(slow(1, Phase::Mlp, 999 * US));
    rig.monitor.rank(1).record(1, &mut timelines[1]);
    rig.monitor.steps().record(report);
    rig.monitor.collect_reports();

    rig.next.step = 0;
    rig.next.started = rig.next.started.max(std::time::Instant::now());
    assert_eq!(rig.run(3, healthy).step, 2);
    let steps = rig.monitor.recent_steps(5);
    assert_eq!(steps.iter().map(|step| step.step).collect::<Vec<_>>(), [2_098, 2_099, 0, 1, 2]);
    assert_eq!(steps[3].ranks[1].blame_ns, 0);
    assert_eq!(Scrape::of(&rig.monitor).get("timing_dropped_total"), 2.0);
    let trace = rig.monitor.chrome_trace();
    assert!(trace.rfind("decode step 2\"") > trace.rfind("decode step 2099\""));
}
