//! An aggregator that an actor has taken out of its monitor.

use std::sync::mpsc;

use crate::rig::*;
use crate::scrape::Scrape;

#[test]
fn a_read_asks_the_owner_and_sees_everything_sent_before_it() {
    let mut rig = Rig::new(2);
    let (mailbox, requests) = mpsc::channel();
    let mut aggregator = rig.monitor.take_aggregator(move |refresh| mailbox.send(refresh).unwrap()).unwrap();
    assert!(rig.monitor.take_aggregator(drop).is_none());
    let reports = rig.reports(healthy);
    rig.send(reports);

    let owner = std::thread::spawn(move || {
        aggregator.answer(requests.recv().unwrap());
        aggregator
    });
    assert_eq!(rig.monitor.recent_steps(9).len(), 1);
    assert_eq!(owner.join().unwrap().latest_step(), Some(0));
}

#[test]
fn a_stuck_owner_leaves_readers_what_it_published_and_a_dead_one_gives_the_work_back() {
    let mut rig = Rig::new(2);
    let (mailbox, unread) = mpsc::channel();
    let mut aggregator = rig.monitor.take_aggregator(move |refresh| mailbox.send(refresh).unwrap()).unwrap();
    for collects in [true, false] {
        let reports = rig.reports(healthy);
        rig.send(reports);
        if collects {
            aggregator.collect();
        }
    }
    let steps = || Scrape::of(&rig.monitor).get("recent_seconds_count series=step");
    assert_eq!([steps(), steps(), steps()], [1.0; 3]);
    assert!(unread.try_iter().count() <= 1, "a silent owner is not asked again");

    drop(aggregator);
    assert_eq!(steps(), 2.0);
    assert!(rig.monitor.take_aggregator(drop).is_some());
}
