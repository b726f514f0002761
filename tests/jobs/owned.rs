//! Transfers that own their buffers, views, threads and futures.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use pollster::block_on;
use rmpi::op::Sum;
use rmpi::{Any, ErrorKind, Tag, View, ViewMut, local};
use rmpi_tests::numbers;

use crate::api::assert_error;
use crate::harness::run;

const LENGTHS: [usize; 4] = [1, 1000, 20_000, 500_000];

#[test]
fn a_transfer_gives_back_each_kind_of_buffer() {
    local(2, |world| {
        let peer = 1 - world.rank();
        for len in LENGTHS {
            let receives = (
                world.start_recv(peer, Tag(0), world.buffer::<u64>(len)?)?,
                world.start_recv(Any, Tag(1), Box::<[u64]>::from(vec![0; len + 1]))?,
            );
            let data: Arc<[u64]> = numbers(world.rank(), len).into();
            let sends = [0, 1].map(|tag| world.start_send(peer, Tag(tag), data.clone()));
            assert!(*receives.0.wait()?.0 == numbers(peer, len));
            let (longer, status) = receives.1.wait()?;
            assert!(longer[..len] == numbers(peer, len) && status.source == peer);
            for send in sends {
                assert!(Arc::ptr_eq(&send?.wait()?, &data));
            }
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_dropped_send_goes_on_and_is_freed_and_a_dropped_receive_takes_nothing() {
    for len in LENGTHS {
        let data: Arc<[u64]> = numbers(0, len).into();
        local(2, |world| {
            drop(world.start_recv(Any, Any, vec![0u64; len])?);
            world.barrier()?;
            match world.rank() {
                0 => drop(world.start_send(1, Tag(0), data.clone())?),
                _ => assert!(world.recv_vec::<u64>(0, Tag(0))?.0 == *data),
            }
            world.barrier()?;
            world.barrier()?;
            assert_eq!(Arc::strong_count(&data), 1);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn a_transfer_may_be_forgotten_or_outlive_its_communicator_or_its_job() {
    let ends = local(2, |world| {
        let peer = 1 - world.rank();
        let late = world
            .duplicate()?
            .start_recv(peer, Tag(0), vec![0u64; 500_000])?;
        world.barrier()?;
        assert!(!late.is_done() && !late.wait_for(Duration::from_millis(5)));
        let copy = world.duplicate()?;
        let transfers = (
            copy.start_recv(peer, Tag(0), vec![0u64; 500_000])?,
            copy.start_send(peer, Tag(0), numbers(0, 500_000))?,
        );
        drop(copy);
        std::mem::forget(transfers.1);
        assert!(transfers.0.wait()?.0 == numbers(0, 500_000));
        let shared = world.share()?;
        Ok((shared.start_recv(peer, Tag(0), vec![0u8])?, shared))
    })
    .unwrap();
    for (transfer, shared) in ends {
        assert_error(block_on(transfer), ErrorKind::Finalized, "");
        assert_error(shared.barrier(), ErrorKind::Finalized, "");
    }
}

#[test]
fn owned_and_scoped_collectives_give_what_blocking_ones_do() {
    local(5, |world| {
        let (me, size) = (world.rank(), world.size());
        let counts: Vec<usize> = (1..=size).map(|it| it * 3000).collect();
        let (total, own) = (counts.iter().sum::<usize>(), counts[me]);
        let data = |len| numbers(me, len);
        macro_rules! in_place {
            ($blocking:ident, $scoped:ident, $owned:ident, ($($before:expr),*), ($($after:expr),*)) => {
                let (mut expected, mut scoped) = (data(total), data(total));
                let owned = world.$owned($($before,)* data(total), $($after),*)?;
                world.$blocking($($before,)* &mut expected, $($after),*)?;
                world.scope(|s| s.$scoped($($before,)* &mut scoped, $($after),*).wait().map(drop))?;
                assert!(scoped == expected && owned.wait()? == expected, stringify!($blocking));
            };
        }
        in_place!(broadcast, ibroadcast, start_broadcast, (3), ());
        in_place!(allreduce, iallreduce, start_allreduce, (), (Sum));
        in_place!(reduce, ireduce, start_reduce, (2), (|a: u64, b: u64| a ^ b));
        in_place!(scan, iscan, start_scan, (), (Sum));
        in_place!(exclusive_scan, iexclusive_scan, start_exclusive_scan, (), (Sum));
        macro_rules! with_input {
            ($blocking:ident, $scoped:ident, $owned:ident, ($($before:expr),*), $input:expr, ($($between:expr),*), $output:expr, ($($after:expr),*)) => {
                let (input, mut expected, mut scoped) = (data($input), vec![0; $output], vec![0; $output]);
                let owned = world.$owned($($before,)* input.clone(), $($between,)* expected.clone(), $($after),*)?;
                world.$blocking($($before,)* &input, $($between,)* &mut expected, $($after),*)?;
                world.scope(|s| s.$scoped($($before,)* &input, $($between,)* &mut scoped, $($after),*).wait().map(drop))?;
                assert!(scoped == expected && owned.wait()? == (input, expected), stringify!($blocking));
            };
        }
        let (part, all, owns) = (4000, 4000 * size, vec![own; size]);
        with_input!(allreduce_into, iallreduce_into, start_allreduce_into, (), all, (), all, (Sum));
        with_input!(reduce_scatter, ireduce_scatter, start_reduce_scatter, (), all, (), part, (Sum));
        with_input!(reduce_scatterv, ireduce_scatterv, start_reduce_scatterv, (), total, (&counts), own, (Sum));
        with_input!(gather, igather, start_gather, (1), part, (), all, ());
        with_input!(gatherv, igatherv, start_gatherv, (1), own, (), total, (&counts));
        with_input!(scatter, iscatter, start_scatter, (4), all, (), part, ());
        with_input!(scatterv, iscatterv, start_scatterv, (4), total, (&counts), own, ());
        with_input!(allgather, iallgather, start_allgather, (), part, (), all, ());
        with_input!(allgatherv, iallgatherv, start_allgatherv, (), own, (), total, (&counts));
        with_input!(alltoall, ialltoall, start_alltoall, (), all, (), all, ());
        with_input!(alltoallv, ialltoallv, start_alltoallv, (), total, (&counts), own * size, (&owns));
        Ok(())
    })
    .unwrap();
}

#[test]
fn views_match_slices_and_each_other() {
    for edge in [1, 3, 20, 90] {
        let cube = numbers(0, edge * edge * edge);
        let strides = [edge * edge, edge, 1];
        local(2, |world| {
            for (outer, inner) in [(0, 1), (0, 2), (1, 2), (2, 0), (2, 1)] {
                let shape = [(edge, strides[outer]), (edge, strides[inner])];
                let offset = (edge - 1) * strides[3 - outer - inner];
                let index = |it: usize| offset + it / edge * shape[0].1 + it % edge * shape[1].1;
                if world.rank() == 0 {
                    let view = View::strided(&cube, offset, &shape)?;
                    world.send_view(1, Tag(0), view.clone())?;
                    world.scope(|s| s.isend_view(1, Tag(0), view.clone()).wait())?;
                    world.send_view(1, Tag(0), view)?;
                    continue;
                }
                let packed: Vec<u64> = (0..edge * edge).map(|it| cube[index(it)]).collect();
                assert!(world.recv_vec::<u64>(0, Tag(0))?.0 == packed);
                let [mut expected, mut one, mut other] = [(); 3].map(|()| vec![0; cube.len()]);
                (0..edge * edge).for_each(|it| expected[index(it)] = packed[it]);
                world.recv_view(0, Tag(0), ViewMut::strided(&mut one, offset, &shape)?)?;
                let view = ViewMut::strided(&mut other, offset, &shape)?;
                world.scope(|s| s.irecv_view(0, Tag(0), view).wait().map(drop))?;
                assert!(one == expected && other == expected);
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn a_view_that_leaves_its_slice_or_overlaps_itself_is_refused() {
    let (data, invalid) = (&mut [0u8; 12], ErrorKind::InvalidArgument);
    assert_error(
        View::strided(data, 0, &[(4, 4)]),
        invalid,
        "reaches element 12",
    );
    assert_error(View::strided(data, 12, &[]), invalid, "has only 12");
    assert_error(
        View::strided(data, 1, &[(usize::MAX, 2)]),
        invalid,
        "has only 12",
    );
    assert_error(
        View::strided(data, 0, &[(usize::MAX, 0); 2]),
        invalid,
        "too many",
    );
    assert_error(
        ViewMut::strided(data, 0, &[(2, 0)]),
        invalid,
        "overlaps itself",
    );
    assert_error(
        ViewMut::strided(data, 0, &[(3, 2), (3, 1)]),
        invalid,
        "overlaps itself",
    );
    assert!(View::strided(data, 0, &[(3, 2), (3, 1)]).is_ok());
    assert!(ViewMut::strided(data, 99, &[(0, 7), (3, 1)]).is_ok());
}

#[test]
fn array_views_convert_in_any_order_and_direction() {
    use ndarray::{Array, s};
    let source = Array::from_shape_fn((40, 50, 60), |(a, b, c)| a * 10_000 + b * 100 + c);
    let part = source.slice(s![..;-3, 7, 5..;2]).reversed_axes();
    local(2, |world| {
        if world.rank() == 0 {
            return world.send_view(1, Tag(0), part.into());
        }
        let mut target = Array::<usize, _>::zeros(part.dim());
        world.recv_view(0, Tag(0), target.slice_mut(s![..;-1, ..]).into())?;
        assert_eq!(target.slice(s![..;-1, ..]), part);
        Ok(())
    })
    .unwrap();
}

#[test]
fn eight_threads_mix_calls_and_futures() {
    for (seed, options) in [
        "-n 1",
        "-n 2",
        "-n 3 --progress thread",
        "-n 3 -x RMPI_KERNEL_COPY=0",
        "-n 3 --transport tcp",
    ]
    .iter()
    .enumerate()
    {
        run(&format!(
            "rmpirun {options} scenario threads {seed} 120 1000000"
        ))
        .printed(&["mixed"]);
    }
}

#[test]
fn a_second_collective_at_once_is_an_error() {
    let has_failed = AtomicBool::new(false);
    local(2, |world| {
        let shared = world.share()?;
        if world.rank() == 1 {
            while !has_failed.load(Relaxed) {
                std::thread::yield_now();
            }
            return shared.barrier();
        }
        let barrier = || {
            shared
                .barrier()
                .inspect_err(|_| has_failed.store(true, Relaxed))
        };
        let (one, other) = std::thread::scope(|threads| {
            let other = threads.spawn(barrier);
            (barrier(), other.join().unwrap())
        });
        assert!(one.is_ok() || other.is_ok());
        assert_error(
            one.and(other),
            ErrorKind::InvalidArgument,
            "another thread is in a collective",
        );
        Ok(())
    })
    .unwrap();
}

#[test]
fn waiting_on_a_future_takes_next_to_no_cpu_time() {
    for transport in ["shm", "tcp"] {
        let job = run(&format!(
            "rmpirun -n 2 --transport {transport} scenario await 1500"
        ));
        let microseconds = job.number();
        assert!(microseconds < 100_000, "{microseconds}");
    }
}

#[test]
fn deadlocks_are_proved_beside_threads_that_cannot_call() {
    for has_shared in [false, true] {
        let result = local(2, |world| {
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(2)
                .build()
                .unwrap();
            pool.install(|| rayon::join(|| (), || ()));
            if has_shared {
                block_on(world.share()?.start_barrier()?)?;
            }
            world.recv(Any, Tag(0), &mut [0u8])
        });
        assert_error(result, ErrorKind::Deadlock, "every rank is waiting");
    }
}

#[test]
fn a_rank_is_not_deadlocked_while_another_thread_may_still_send() {
    local(2, |world| {
        let shared = world.share()?;
        std::thread::scope(|threads| {
            let sender = threads.spawn(|| {
                // Far longer than it takes to prove a deadlock.
                std::thread::sleep(Duration::from_secs(3));
                shared.send(1 - shared.rank(), Tag(0), &[7u8])
            });
            assert_eq!(shared.recv_vec::<u8>(Any, Tag(0))?.0, [7]);
            sender.join().unwrap()
        })
    })
    .unwrap();
}

#[test]
fn a_job_ends_although_a_thread_still_listens() {
    let listeners = local(2, |world| {
        let shared = world.share()?;
        if world.rank() == 1 {
            // By now rank 0 is finalizing.
            std::thread::sleep(Duration::from_millis(200));
            shared.send(0, Tag(0), &[1u8])?;
        }
        Ok(std::thread::spawn(move || {
            loop {
                if let Err(error) = shared.recv_vec::<u8>(Any, Any) {
                    break error.kind();
                }
            }
        }))
    });
    for listener in listeners.unwrap() {
        assert_eq!(listener.join().unwrap(), ErrorKind::Finalized);
    }
}

#[test]
fn a_dropped_reduction_whose_destructor_panics_harms_nothing() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("bang");
        }
    }
    local(2, |world| {
        let shared = world.share()?;
        for is_done in [false, true] {
            let bomb = Bomb;
            let transfer = shared.start_allreduce(vec![1], move |a, b| {
                let _bomb = &bomb;
                a + b
            })?;
            assert!(!is_done || transfer.wait_for(Duration::MAX));
            drop(transfer);
            assert_eq!(world.allreduce_one(1, Sum)?, 2);
        }
        block_on(shared.start_barrier()?)
    })
    .unwrap();
}

#[test]
fn a_timeout_shows_what_a_shared_rank_waits_for() {
    run("rmpirun -n 2 --timeout 3 scenario receive-beside-timer")
        .failed(124, &["--timeout has passed", "recv from", "tag 7"]);
}
