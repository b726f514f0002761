//! Numbers beyond the primitive ones, values, sparse exchanges, and the program's own errors.

use anyhow::Context;
use half::{bf16, f16};
use num_complex::Complex;
use rmpi::op::{Max, MaxLoc, MinLoc, Prod, Sum};
use rmpi::{Any, ErrorKind, Located, SelfDescribing, Tag, local, try_local};
use serde_json::{Value, json};

use crate::api::assert_error;
use crate::harness::run;

#[test]
fn arrays_complex_numbers_and_locations_reduce() {
    local(4, |world| {
        let me = world.rank();
        assert_eq!(
            world.allreduce_one([[me, 1], [2, 9 - me]], Max)?,
            [[3, 1], [2, 9]]
        );
        let number = Complex::new(1.0, me as f64);
        assert_eq!(world.allreduce_one(number, Sum)?, Complex::new(4.0, 6.0));
        assert_eq!(world.allreduce_one(number, Prod)?, Complex::new(-10.0, 0.0));
        let located = |value: f64, index: u64| Located { value, index };
        let mine = located([5.0, 1.0, 5.0, 1.0][me], 9 - me as u64);
        assert_eq!(world.allreduce_one(mine, MinLoc)?, located(1.0, 6));
        assert_eq!(world.allreduce_one(mine, MaxLoc)?, located(5.0, 7));
        Ok(())
    })
    .unwrap();
}

/// Each number meets others of every magnitude, in the vector loops and in their tails.
#[test]
fn half_precision_sums_have_the_bits_of_scalar_ones() {
    macro_rules! check {
        ($world:ident, $half:ty, $len:ident) => {
            let number = |it: usize| <$half>::from_bits((it * (1 + $world.rank() * 7918)) as u16);
            let mut ours: Vec<$half> = (0..$len).map(number).collect();
            let mut scalar = ours.clone();
            $world.allreduce(&mut ours, Sum)?;
            $world.allreduce(&mut scalar, |a: $half, b: $half| a + b)?;
            for (ours, scalar) in ours.iter().zip(scalar) {
                assert!(ours.to_bits() == scalar.to_bits() || ours.is_nan() && scalar.is_nan());
            }
        };
    }
    local(3, |world| {
        for len in [1, 13, 1003, 200_001] {
            check!(world, f16, len);
            check!(world, bf16, len);
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn the_two_half_precisions_are_told_apart() {
    let result = local(2, |world| match world.rank() {
        0 => world.allreduce(&mut [f16::ONE], Sum),
        _ => world.allreduce(&mut [bf16::ONE], Sum),
    });
    assert_error(result, ErrorKind::CollectiveMismatch, "bf16");
}

#[test]
fn a_value_that_needs_its_field_names_says_so() {
    local(3, |world| {
        let (me, config) = (
            world.rank(),
            json!({"solver": {"kind": "cg", "limits": [1, -2.5, null]}}),
        );
        let plain = world.sendrecv_value::<_, Value>(me, &config, me, Tag(0));
        assert_error(plain, ErrorKind::Decode, "SelfDescribing");
        let mut wrapped = SelfDescribing(if me == 1 { config.clone() } else { Value::Null });
        world.broadcast_value(1, &mut wrapped)?;
        assert_eq!(wrapped.0, config);
        let words = ["", "one", "and two"].map(String::from);
        assert_eq!(
            world.scatter_value(2, (me == 2).then(|| words.to_vec()))?,
            words[me]
        );
        Ok(())
    })
    .unwrap();
}

#[test]
fn sparse_exchanges_in_a_row_stay_apart() {
    for size in [1, 2, 7] {
        local(size, |world| {
            for seed in 0..60 {
                let part = |from: usize, to: usize| {
                    let random =
                        &mut fastrand::Rng::with_seed((seed * 100 + from * 10 + to) as u64);
                    let len = [0, 1, 300, 40_000][random.usize(..4)];
                    (random.u8(..3) == 0).then(|| rmpi_tests::numbers(seed + from, len))
                };
                let me = world.rank();
                let outgoing =
                    Vec::from_iter((0..size).rev().filter_map(|to| Some((to, part(me, to)?))));
                let parts = Vec::from_iter(outgoing.iter().map(|(to, part)| (*to, &part[..])));
                let expected =
                    Vec::from_iter((0..size).filter_map(|from| Some((from, part(from, me)?))));
                assert!(world.sparse_alltoall(&parts)? == expected, "seed {seed}");
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn scopes_and_local_jobs_take_the_programs_own_errors() {
    let result = try_local(2, |world| {
        world.try_scope(|s| {
            s.ibarrier().wait()?;
            match world.rank() {
                0 => "x".parse().context("no count"),
                _ => Ok(1),
            }
        })
    });
    assert_eq!(
        format!("{:#}", result.unwrap_err()),
        "no count: invalid digit found in string"
    );
}

#[test]
fn a_returned_error_is_printed_once() {
    for mistake in ["error", "causes"] {
        let job = run(&format!("RUST_BACKTRACE=0 rmpirun -n 3 scenario {mistake}"));
        let job = job.failed(1, &["rank 2 on ", "out of cheese"]);
        assert_eq!(job.err.matches("out of cheese").count(), 1, "{}", job.err);
        assert_eq!(
            job.err.contains("no lunch: out of cheese"),
            mistake == "causes"
        );
    }
}

#[test]
fn an_isend_that_failed_at_once_is_no_deadlock() {
    for size in [1, 4] {
        let error = local(size, |world| {
            let mut halo = [0.0];
            world.scope(|s| {
                let request = s.irecv(Any, Tag(0), &mut halo);
                s.isend(size, Tag(0), &[1.0]);
                request.wait().map(drop)
            })
        })
        .unwrap_err();
        assert!(!error.to_string().contains("deadlock"), "{error}");
        assert_error(
            Err::<(), _>(error),
            ErrorKind::InvalidArgument,
            &format!("isend to rank {size}, tag 0: "),
        );
    }
}

#[test]
fn a_local_job_raises_its_descriptor_limit_or_names_it() {
    run("ulimit -Sn 64; scenario local 40").succeeded();
    for ranks in [16, 40] {
        run(&format!("ulimit -n 64; scenario local {ranks}")).exited(1, &["`ulimit -n`"]);
    }
}

#[test]
fn a_value_of_the_wrong_type_is_called_that() {
    local(1, |world| {
        let error = world
            .sendrecv_value::<_, u64>(0, &1u8, 0, Tag(0))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("the type that was sent") && !error.contains("SelfDescribing"),
            "{error}"
        );
        Ok(())
    })
    .unwrap();
}

#[test]
fn vectors_of_any_lengths_pass_through_collectives() {
    local(4, |world| {
        let me = world.rank();
        let part =
            |from: usize, to: usize| vec![(10 * from + to) as u16; (from * to * 7001) % 20_000];
        let mut items = part(me, 3);
        world.broadcast_vec(2, &mut items)?;
        assert_eq!(items, part(2, 3));
        assert_eq!(
            world.allgather_vec(&part(me, 1))?,
            [0, 1, 2, 3].map(|from| part(from, 1))
        );
        let got = world.alltoall_vec(&[0, 1, 2, 3].map(|to| part(me, to)))?;
        assert_eq!(got, [0, 1, 2, 3].map(|from| part(from, me)));
        assert_error(
            world.alltoall_vec(&[items]),
            ErrorKind::InvalidArgument,
            "must be 4",
        );
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_subgroup_needs_only_its_members_and_is_named_in_a_deadlock() {
    let stuck = local(4, |world| {
        assert_error(
            world.subgroup(&[1, 1]),
            ErrorKind::InvalidArgument,
            "named twice",
        );
        assert_error(
            world.subgroup(&[4]),
            ErrorKind::InvalidArgument,
            "no rank 4",
        );
        if world.rank() < 2 {
            return world.barrier();
        }
        let pair = world.subgroup(&[3, 2])?.unwrap();
        assert_eq!(pair.allgather_vec(&[world.rank()])?, [[3], [2]]);
        pair.recv(1 - pair.rank(), Tag(7), &mut [0u8]).map(drop)
    });
    let words = "recv from rank 3 (0 in the communicator), tag 7, on the communicator of ranks 3,2";
    assert_error(stuck, ErrorKind::Deadlock, words);
    let different = local(2, |world| {
        world.subgroup(&[world.rank(), 1 - world.rank()]).map(drop)
    });
    assert_error(
        different,
        ErrorKind::CollectiveMismatch,
        "different members",
    );
}

#[test]
fn a_member_of_a_later_subgroup_may_be_early() {
    let sizes = local(3, |world| {
        // Rank 0 has rank 2's request for the second before it makes the first.
        if world.rank() == 0 {
            world.recv(2, Tag(0), &mut [0u8])?;
            world
                .start_recv(0, Tag(1), vec![0u8])?
                .wait_for(std::time::Duration::from_millis(100));
        } else if world.rank() == 2 {
            world.send(0, Tag(0), &[0u8])?;
        }
        let groups = [world.subgroup(&[0, 1])?, world.subgroup(&[0, 2])?];
        Ok(groups.iter().flatten().count())
    });
    assert_eq!(sizes.unwrap(), [2, 1, 1]);
}
