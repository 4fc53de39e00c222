//! Holding SLOs, in virtual time.

use stepwatch_timing::Nanos;

use super::virtual_time::{LONE_STEP, MS, Mode, Request, TOKEN, serve, traffic};
use crate::scheduler::SloTargets;
use crate::scheduler::slo::MIN_WAIT_FOR_PROMOTION;

const HOLD: Mode = Mode::Hold { sheds: false };
const NONE: f64 = f64::INFINITY;
const CHAT: SloTargets =
    SloTargets { ttft: Nanos(4.0 * 140.0 * TOKEN), tpot: Nanos(8.0 * LONE_STEP), itl: Nanos(NONE), e2e: Nanos(NONE) };

fn fixed() -> impl Iterator<Item = Mode> {
    [16, 32, 64, 512].map(|step_tokens| Mode::Fixed { step_tokens }).into_iter()
}

fn share(items: impl Iterator<Item = bool>) -> f64 {
    let items: Vec<bool> = items.collect();
    items.iter().filter(|&&item| item).count() as f64 / items.len() as f64
}

fn goodput(requests: &[Request]) -> f64 {
    share(requests.iter().map(Request::is_good))
}

fn good_gaps(requests: &[Request]) -> f64 {
    share(requests.iter().flat_map(|request| request.gaps().map(|gap| gap < request.slos.itl.0)))
}

fn end(requests: &[Request]) -> f64 {
    requests.iter().filter_map(|request| request.tokens.last().copied()).fold(0.0, f64::max)
}

#[test]
fn it_keeps_more_requests_good_than_any_fixed_budget_and_most_in_overload() {
    for (load, min_goodput) in [(0.3, 0.9), (0.7, 0.85), (1.2, 0.7)] {
        let mean =
            |policy| (0..3).map(|seed| goodput(&serve(policy, traffic(seed, 300, load, CHAT)))).sum::<f64>() / 3.0;
        let best_fixed = fixed().map(mean).fold(0.0, f64::max);
        let held = mean(HOLD);
        println!("load {load}: {held:.3} against {best_fixed:.3}");
        assert!(held >= min_goodput && held >= best_fixed - 0.01, "load {load}: {held} against {best_fixed}");
    }
}

#[test]
fn gaps_stay_within_their_slo_at_little_cost_in_throughput() {
    let smooth = SloTargets { itl: Nanos(10.0 * LONE_STEP), ..SloTargets::default() };
    assert!(good_gaps(&serve(HOLD, traffic(1, 300, 0.6, smooth))) >= 0.99);

    let flood = || traffic(1, 200, 50.0, smooth);
    let held = serve(HOLD, flood());
    let quickest = fixed()
        .map(|policy| serve(policy, flood()))
        .filter(|served| good_gaps(served) >= 0.99)
        .map(|served| end(&served));
    let quickest = quickest.fold(NONE, f64::min);
    assert!(
        good_gaps(&held) >= 0.99 && quickest.is_finite() && end(&held) < 1.1 * quickest,
        "{} against {quickest}",
        end(&held)
    );
}

#[test]
fn a_lone_prompt_is_prefilled_in_the_largest_chunks() {
    let lone =
        || vec![Request::new(0.0, 2_000, 2, SloTargets { itl: Nanos(4.0 * LONE_STEP), ..SloTargets::default() })];
    assert_eq!(serve(HOLD, lone())[0].ttft(), serve(Mode::Fixed { step_tokens: 512 }, lone())[0].ttft());
}

#[test]
fn slos_beyond_the_device_do_not_collapse_throughput() {
    let hopeless = SloTargets { ttft: Nanos(MS), itl: Nanos(MS), tpot: Nanos(MS), e2e: Nanos(MS) };
    let requests = || traffic(2, 200, 5.0, hopeless);
    let unheld = end(&serve(Mode::Fixed { step_tokens: 512 }, requests()));
    assert!(end(&serve(HOLD, requests())) < 1.1 * unheld);

    let shed = serve(Mode::Hold { sheds: true }, requests());
    let tokens: usize = shed
        .iter()
        .filter(|request| request.retry_after.is_none())
        .map(|request| request.prompt + request.output)
        .sum();
    assert!(tokens as f64 * TOKEN > 0.6 * end(&shed), "the device was mostly idle");
}

#[test]
fn shedding_refuses_no_more_than_would_be_late_and_the_rest_are_in_time() {
    let shed = Mode::Hold { sheds: true };
    let served = serve(shed, traffic(3, 600, 1.2, CHAT));
    let (refused, taken): (Vec<Request>, Vec<Request>) =
        served.into_iter().partition(|request| request.retry_after.is_some());
    // A refusal stands in for a late answer, so there must be no more of them than would have been late.
    let late = serve(HOLD, traffic(3, 600, 1.2, CHAT)).iter().filter(|request| !request.is_good()).count();
    assert!((1..=late).contains(&refused.len()), "{} refused, against {late} late", refused.len());
    assert!(refused.iter().all(|request| request.tokens.is_empty()));
    assert!(goodput(&taken) > 0.9, "{}", goodput(&taken));
    assert!(share(serve(shed, traffic(3, 300, 0.2, CHAT)).iter().map(|request| request.retry_after.is_some())) < 0.03);
}

#[test]
fn prompts_that_are_submitted_together_are_shed_together_whatever_their_order() {
    let is_shed = |lengths: [usize; 2]| {
        let mut requests = traffic(5, 40, 0.2, CHAT);
        // One other prompt waits, and leaves time for about 500 more tokens.
        let later = 60_000.0 * MS;
        requests.push(Request::new(later, 20, 2, CHAT));
        requests.push(Request::new(later, lengths[0], 2, CHAT));
        requests.push(Request { joins_previous: true, ..Request::new(later, lengths[1], 2, CHAT) });
        serve(Mode::Hold { sheds: true }, requests)[41].retry_after.is_some()
    };
    assert_eq!([[5, 3_000], [3_000, 5]].map(is_shed), [true, true]);
    assert_eq!([[5, 300], [300, 5]].map(is_shed), [false, false]);
    assert!(is_shed([300, 300]), "each would be in time alone, but not both");
}

#[test]
fn a_refusal_behind_a_full_batch_says_when_a_place_comes_free() {
    let patient = SloTargets { ttft: Nanos(1_000.0 * MS), ..SloTargets::default() };
    let mut requests = vec![Request::new(0.0, 8, 1_000, patient); 32];
    requests.push(Request::new(2_000.0 * MS, 8, 1, patient));
    let served = serve(Mode::Hold { sheds: true }, requests);
    let wait = end(&served) - 2_000.0 * MS;
    assert!(
        (0.6..1.2).contains(&(served[32].retry_after.unwrap() / wait)),
        "{:?} against {wait}",
        served[32].retry_after
    );
}

#[test]
fn a_flood_of_batch_work_leaves_chat_in_time_and_takes_what_is_left() {
    let chat = SloTargets { itl: Nanos(8.0 * LONE_STEP), ..CHAT };
    let flood = vec![Request::new(0.0, 300, 200, SloTargets::default()); 300];
    let mixed = || [flood.clone(), traffic(4, 200, 0.2, chat)].concat();
    let served = serve(HOLD, mixed());
    let alone = goodput(&serve(HOLD, traffic(4, 200, 0.2, chat)));
    println!("{} against {alone}", goodput(&served[300..]));
    assert!(goodput(&served[300..]) > alone - 0.05 && good_gaps(&served[300..]) >= 0.99, "{}", goodput(&served[300..]));

    let unheld = serve(Mode::Fixed { step_tokens: 512 }, mixed());
    assert!(goodput(&unheld[300..]) < 0.1 && end(&served) < 1.1 * end(&unheld));
}

#[test]
fn a_request_that_yields_is_served_in_bounded_time_however_long_the_overload_lasts() {
    let mut requests: Vec<Request> =
        (0..4_000).map(|index| Request::new(f64::from(index) * 15.0 * MS, 60, 1, CHAT)).collect();
    requests.insert(1, Request::new(0.0, 3_000, 1, CHAT));
    let served = serve(HOLD, requests);
    let own_ns = serve(HOLD, vec![Request::new(0.0, 3_000, 1, CHAT)])[0].ttft();
    assert!(served[1].ttft() < MIN_WAIT_FOR_PROMOTION.0 + 8.0 * own_ns, "{}", served[1].ttft());
    assert!(goodput(&served) > 0.7, "{}", goodput(&served));
}

#[test]
fn promoted_batch_work_never_takes_the_places_that_chat_needs() {
    let flood = vec![Request::new(0.0, 100, 4_000, SloTargets::default()); 80];
    let chat = traffic(6, 2_500, 0.9, CHAT);
    let served = serve(HOLD, [flood, chat.clone()].concat());
    // Promotions begin after 30 s, and the chat goes on for about 120 s.
    let beside_batch = goodput(&served[80..]);
    let alone = goodput(&serve(HOLD, chat));
    assert!(beside_batch > alone - 0.05, "{beside_batch} against {alone}");
}

#[test]
fn the_first_choice_prefills_the_prompt_even_if_only_its_siblings_seem_to_be_in_time() {
    let mut requests = traffic(5, 40, 0.2, CHAT);
    let first = Request::new(60_000.0 * MS, 2_500, 2, CHAT);
    let sibling = Request { joins_previous: true, is_sibling: true, ..first.clone() };
    requests.extend([first, sibling.clone(), sibling]);
    let cached: Vec<usize> = serve(HOLD, requests)[40..].iter().map(|request| request.cached_tokens).collect();
    assert_eq!(cached, [0, 2_496, 2_496]);
}
