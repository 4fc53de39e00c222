//! The CUDA backend, through the engine.
//!
//! One test body serves two targets. `external_host::*` runs it on this machine's CPU, against the
//! stand-in libraries in `stand_in/`: that proves the logic, and is not a GPU run. `gpu::*`,
//! `shared_gpu::*` (several ranks on one card), `large_gpu::*` and `two_gpus::*` run it on real cards.
#![cfg(all(feature = "cuda", target_os = "linux"))]

#[cfg(feature = "cli")]
mod commands;
#[path = "../common/edited.rs"]
mod edited;
mod failures;
mod large_pools;
mod launches;
mod memory;
mod model;
#[path = "../common/reference.rs"]
mod reference;
mod sampling;
mod self_test;
mod stand_in;
mod target;
mod timing;

macro_rules! tests {
    ($reason:literal, $arguments:tt, $($module:ident::$name:ident),*) => {
        $(
            #[test]
            #[ignore = $reason]
            fn $name() {
                crate::$module::$name $arguments;
            }
        )*
    };
}

macro_rules! targets {
    (
        one_rank: [$($one:tt)*],
        shared_card: [$($shared:tt)*],
        two_gpus: [$($two:tt)*],
        large_card: [$($large:tt)*],
        host_only: [$($host:tt)*],
        commands: [$($commands:tt)*]
    ) => {
        #[cfg(target_arch = "x86_64")]
        mod external_host {
            tests!("needs g++", (crate::target::Target::Host), $($one)*, $($shared)*, $($two)*, $($large)*);
            tests!("needs g++", (), $($host)*);
            #[cfg(feature = "cli")]
            tests!("needs g++", (), $($commands)*);
        }
        mod gpu {
            tests!("needs a GPU", (crate::target::Target::Gpu), $($one)*);
        }
        mod shared_gpu {
            tests!("needs a GPU", (crate::target::Target::Gpu), $($shared)*);
        }
        mod large_gpu {
            tests!("needs a GPU with 32 GiB", (crate::target::Target::Gpu), $($large)*);
        }
        mod two_gpus {
            tests!("needs two GPUs and NCCL", (crate::target::Target::Gpu), $($two)*);
        }
    };
}

targets! {
    one_rank: [
        self_test::the_self_test_passes_on_one_rank,
        model::references_on_one_rank,
        model::odd_shapes_on_one_rank,
        model::a_long_context_beside_short_ones_matches_the_cpu,
        model::a_hybrid_conforms,
        model::experts_match_their_references,
        self_test::the_self_test_covers_experts,
        model::a_request_that_overflows_fails_alone_and_leaves_nothing_behind,
        sampling::every_option_chooses_as_the_host_does,
        timing::every_phase_is_timed_and_they_add_up,
        timing::the_public_clock_times_a_users_stream_and_graph,
        timing::a_graph_may_outlive_the_clock_that_it_writes_to
    ],
    shared_card: [
        self_test::a_proved_backend_answers_as_an_unproved_one,
        model::references_on_a_shared_card,
        model::odd_shapes_on_two_ranks,
        model::experts_match_their_references_on_several_ranks,
        model::a_hybrid_is_the_same_on_four_ranks,
        sampling::two_ranks_choose_as_the_host_does,
        timing::collectives_are_timed_too,
        timing::without_profiling_the_step_times_remain,
        timing::a_delay_shows_in_its_phase_on_its_rank,
        failures::ranks_on_one_card_survive_a_panic_and_name_a_hang,
        failures::a_stuck_device_is_found_by_its_mark
    ],
    two_gpus: [
        model::references_over_nccl,
        self_test::the_self_test_passes_over_nccl,
        failures::nccl_ranks_survive_a_panic_and_name_a_hang
    ],
    large_card: [
        large_pools::pages_and_states_beyond_4_gib_hold_their_own_numbers
    ],
    host_only: [
        failures::an_nccl_error_rebuilds_the_ranks_and_leaks_nothing,
        failures::a_poisoned_context_is_fatal_without_a_restart,
        failures::an_old_card_is_refused,
        failures::a_rank_that_waits_in_an_nccl_call_can_be_aborted,
        failures::engines_that_start_and_stop_leave_anothers_capture_alone,
        memory::the_kv_pool_takes_what_the_memory_fraction_leaves,
        memory::a_fraction_that_leaves_nothing_for_graphs_is_refused_by_name,
        memory::a_restart_succeeds_after_another_process_has_grown,
        memory::running_out_of_memory_says_what_to_lower,
        launches::progress_marks_can_be_left_out,
        launches::decode_steps_replay_graphs_unless_told_not_to,
        launches::a_decode_step_takes_five_launches_a_layer,
        launches::a_decode_step_through_cublas_takes_eight_launches_a_layer,
        self_test::the_self_test_launches_every_kernel,
        self_test::a_broken_kernel_is_caught_and_its_operation_named
    ],
    commands: [
        commands::auto_takes_a_gpu_that_passes_and_otherwise_says_why,
        commands::check_reports_a_card_and_says_that_one_cannot_try_a_collective,
        commands::the_users_libraries_win_over_a_toolkits_unless_the_driver_is_too_old_for_them
    ]
}
