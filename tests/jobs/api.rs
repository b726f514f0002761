//! The rank API on threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use rmpi::op::Sum;
use rmpi::{Any, Comm, Error, ErrorKind, Result, Tag, local};
use rmpi_tests::numbers;

#[test]
fn conforms_on_1_to_17_ranks() {
    for ranks in 1..=17 {
        let seed = 100 + ranks as u64;
        println!("{ranks} ranks, seed {seed}");
        local(ranks, |world| {
            rmpi_tests::conformance(
                world,
                seed,
                if [2, 3, 7, 12].contains(&ranks) {
                    4 << 20
                } else {
                    300_000
                },
            )
        })
        .unwrap();
    }
}

#[track_caller]
pub fn assert_error<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{:?}: {error}",
        error.kind()
    );
}

#[test]
fn errors_name_the_call_the_peer_and_the_tag() {
    use ErrorKind::*;
    local(2, |world| {
        if world.rank() == 0 {
            (1..=4).try_for_each(|tag| world.send(1, Tag(tag), &[1u32; 3]))?;
            (5..=7).try_for_each(|tag| world.send_value(1, Tag(tag), &u64::MAX))?;
            return world.send(1, Tag(8), &[7u32]);
        }
        assert_error(
            world.send(2, Tag(9), &[0u8]),
            InvalidArgument,
            "send to rank 2, tag 9: the communicator has only 2 ranks",
        );
        assert_error(
            world.recv(5, Any, &mut [0u8]),
            InvalidArgument,
            "recv from rank 5, any tag",
        );
        assert_error(
            world.broadcast(2, &mut [0u8]),
            InvalidArgument,
            "broadcast: the root is rank 2",
        );
        assert_error(
            world.allgather(&[0u8], &mut [0; 3]),
            InvalidArgument,
            "allgather: `all` has 3 elements, but must have 2",
        );
        assert_error(
            world.alltoallv(&[0u8], &[1, usize::MAX], &mut [], &[0, 0]),
            InvalidArgument,
            "alltoallv: `input` has 1",
        );
        assert_error(
            world.recv(Any, Tag(1), &mut [0u32; 2]),
            Truncated,
            "recv from rank 0, tag 1: 3 u32 came, but the buffer holds only 2",
        );
        assert_error(
            world.recv(0, Any, &mut [0f32; 3]),
            TypeMismatch,
            "recv from rank 0, tag 2: 3 u32 came, but f32 was expected",
        );
        assert_error(
            world.recv_vec::<[u8; 5]>(0, Tag(3)),
            TypeMismatch,
            "recv_vec from rank 0, tag 3: 12 bytes",
        );
        assert_error(
            world.recv_value::<[u32; 3]>(0, Tag(4)),
            TypeMismatch,
            "recv_value from rank 0, tag 4",
        );
        assert_error(
            world.recv_vec::<u8>(0, Tag(5)),
            TypeMismatch,
            "a value came",
        );
        assert_error(
            world.recv_value::<String>(0, Tag(6)),
            Decode,
            "recv_value from rank 0, tag 6",
        );
        assert_error(world.recv_value::<u32>(0, Tag(7)), Decode, "left over");
        assert_eq!(world.recv_vec::<u8>(Any, Any)?.0, 7u32.to_ne_bytes());
        Ok(())
    })
    .unwrap();
}

/// If matching were quadratic, this would take minutes.
#[test]
fn arrays_are_checked_by_their_numbers() {
    local(2, |world| {
        if world.rank() == 0 {
            return (0..3).try_for_each(|_| world.send(1, Tag(0), &[[1f64; 3]; 2]));
        }
        let words = "6 f64 came, but f32 was expected";
        let flat = world.recv(0, Any, &mut [[0f32; 3]; 4]);
        assert_error(flat, ErrorKind::TypeMismatch, words);
        let nested = world.recv(0, Any, &mut [[[0f32; 3]; 2]; 2]);
        assert_error(nested, ErrorKind::TypeMismatch, words);
        world.recv(0, Any, &mut [0f64; 6]).map(drop)
    })
    .unwrap();
}

#[test]
fn a_hundred_thousand_match_in_the_worst_order() {
    const COUNT: u32 = 100_000;
    local(3, |world| {
        if world.rank() > 0 {
            let send_half = || {
                (0..COUNT)
                    .filter(|tag| *tag as usize % 2 == world.rank() - 1)
                    .try_for_each(|tag| world.send(0, Tag(tag), &[tag]))
            };
            return send_half()
                .and_then(|()| world.barrier())
                .and_then(|()| world.barrier())
                .and_then(|()| send_half());
        }
        world.barrier()?;
        for tag in (0..COUNT).rev() {
            assert_eq!(
                if tag % 3 == 0 {
                    world.recv_vec::<u32>(Any, Tag(tag))
                } else {
                    world.recv_vec(tag as usize % 2 + 1, Tag(tag))
                }?
                .0,
                [tag]
            );
        }
        let mut got = vec![0; COUNT as usize];
        world.scope(|s| {
            got.chunks_mut(1)
                .zip(0..COUNT)
                .rev()
                .for_each(|(slot, tag)| drop(s.irecv(Any, Tag(tag), slot)));
            world.barrier()
        })?;
        assert!(got.into_iter().eq(0..COUNT));
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_scope_finishes_forgotten_requests_and_returns_their_first_error() {
    local(2, |world| {
        let (peer, data, mut got, mut short) = (
            1 - world.rank(),
            numbers(1, 100_000),
            vec![0u64; 100_000],
            [0u64],
        );
        let result = world.scope(|s| {
            std::mem::forget(s.irecv(peer, Tag(0), &mut got));
            std::mem::forget(s.irecv(peer, Tag(1), &mut short));
            (0..2).for_each(|tag| std::mem::forget(s.isend(peer, Tag(tag), &data)));
            s.isend(9, Tag(0), &data);
            Ok(())
        });
        assert_error(result, ErrorKind::Truncated, "irecv from rank");
        assert!(got == data);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_synchronous_send_waits_and_a_receive_can_be_cancelled() {
    local(1, |world| {
        let mut buffer = [0u8];
        world.scope(|s| {
            let (buffer, status) = s.irecv(0, Tag(0), &mut buffer).cancel()?;
            let send = s.issend(0, Tag(0), &[5u8]);
            assert!(
                status.is_none()
                    && world.probe(Any, Any)?.bytes == 1
                    && !send.is_done()
                    && world.try_probe(0, Tag(1))?.is_none()
            );
            let (buffer, status) = s.irecv(0, Tag(0), buffer).cancel()?;
            assert!(status.is_some() && buffer == [5]);
            send.wait()
        })
    })
    .unwrap();
}

#[test]
fn leaving_a_scope_withdraws_unmatched_receives() {
    local(1, |world| {
        let mut buffer = [0u8];
        let left = world.scope(|s| {
            Err::<(), _>(Error::other(format!(
                "gave up {}",
                s.irecv(0, Tag(0), &mut buffer).is_done()
            )))
        });
        assert_error(left, ErrorKind::Other, "gave up false");
        world.send(0, Tag(0), &[1u8])?;
        assert!(world.recv_vec::<u8>(0, Tag(0))?.0 == [1] && buffer == [0]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn leaving_a_scope_in_mid_receive_leaves_the_message() {
    local(2, |world| {
        let mut data = vec![world.rank() as u8; 64 << 20];
        if world.rank() == 1 {
            return world.send(0, Tag(0), &data);
        }
        world.probe(1, Tag(0))?;
        let left = world.scope(|s| {
            s.irecv(1, Tag(0), &mut data);
            Err::<(), _>(Error::other("second thoughts"))
        });
        assert_error(left, ErrorKind::Other, "second thoughts");
        data.fill(9);
        assert!(world.recv_vec::<u8>(1, Tag(0))?.0 == vec![1; 64 << 20]);
        assert!(data.iter().step_by(4096).all(|&byte| byte == 9));
        Ok(())
    })
    .unwrap();
}

#[test]
fn leaving_a_scope_gives_the_oldest_message_to_a_posted_receive() {
    local(1, |world| {
        let mut buffers = [[0u8]; 3];
        let [a, b, c] = &mut buffers;
        let mut outer = None;
        let left = world.scope(|s| {
            (1..=3u8).try_for_each(|number| world.send(0, Tag(0), &[number]))?;
            let first = s.irecv(0, Tag(0), a);
            s.irecv(0, Tag(0), b);
            first.wait()?;
            // It takes the place of the first in the scope's table.
            s.irecv(0, Tag(0), c);
            outer = Some(world.start_recv(0, Tag(0), vec![0u8])?);
            Err::<(), _>(Error::other("gave up"))
        });
        assert_error(left, ErrorKind::Other, "gave up");
        assert_eq!(outer.unwrap().wait()?.0, [2]);
        assert_eq!(world.recv_vec::<u8>(0, Tag(0))?.0, [3]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_send_can_be_cancelled_after_its_receiver_has_dropped_the_communicator() {
    local(2, |world| {
        let copy = world.duplicate()?;
        let send = (world.rank() == 0).then(|| copy.start_send(1, Tag(0), vec![0u8; 1 << 20]));
        world.barrier()?;
        drop(copy);
        world.duplicate()?.barrier()?;
        send.map_or(Ok(()), |send| {
            assert!(send?.cancel()?.is_none());
            Ok(())
        })
    })
    .unwrap();
}

#[test]
fn leaving_a_scope_in_mid_send_ends_the_job() {
    for panics in [false, true] {
        let rank = |world: &Comm| {
            let data = vec![1u8; 64 << 20];
            if world.rank() == 1 {
                return world
                    .recv(0, Tag(1), &mut [0u8])
                    .map(drop)
                    .inspect_err(|error| assert!(error.to_string().contains("second thoughts")));
            }
            let leave = || {
                world.scope(|s| {
                    s.isend(1, Tag(0), &data);
                    if panics {
                        panic!("second thoughts")
                    } else {
                        Err(Error::other("second thoughts"))
                    }
                })
            };
            let left = catch_unwind(AssertUnwindSafe(leave));
            assert_error(world.barrier(), ErrorKind::Aborted, "second thoughts");
            left.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
        };
        match catch_unwind(|| local(2, rank)) {
            Ok(result) => assert!(!panics && result.unwrap_err().to_string() == "second thoughts"),
            Err(payload) => assert!(panics && payload.downcast_ref() == Some(&"second thoughts")),
        }
    }
}

#[test]
fn a_reduction_cannot_call_back_and_its_panic_ends_the_job() {
    let reentering = |world: &Comm| {
        world.allreduce_one(
            1,
            |a: i32, b: i32| if world.barrier().is_err() { a + b } else { 0 },
        )
    };
    assert_eq!(local(2, reentering).unwrap(), [2, 2]);
    let panicking = || {
        local(3, |world| {
            world.allreduce(&mut vec![1; 100_000], |_: i32, _: i32| panic!("bad sum"))
        })
    };
    assert_eq!(
        catch_unwind(panicking).unwrap_err().downcast_ref(),
        Some(&"bad sum")
    );
}

#[test]
fn a_reduction_that_is_dropped_with_its_scope_cannot_start_an_operation() {
    struct OnDrop<'a>(Option<Box<dyn FnOnce() + 'a>>);
    // SAFETY: it stays on its thread.
    unsafe impl Send for OnDrop<'_> {}
    impl Drop for OnDrop<'_> {
        fn drop(&mut self) {
            self.0.take().unwrap()();
        }
    }
    fn sum_then<'a>(action: impl FnOnce() + 'a) -> impl Fn(i32, i32) -> i32 + Send + 'a {
        let hook = OnDrop(Some(Box::new(action)));
        move |a, b| {
            let _ = &hook;
            a + b
        }
    }
    for (fails, is_nested) in [(false, false), (false, true), (true, false), (true, true)] {
        local(2, |world| {
            let (mut data, mut late) = ([1], [0u8]);
            let left = world.scope(|s| {
                let mut late = Some(&mut late);
                let mut receive = move || drop(s.irecv(Any, Tag(0), late.take().unwrap()));
                let action = move || {
                    if is_nested {
                        drop(s.iallreduce(&mut [], sum_then(receive)))
                    } else {
                        receive()
                    }
                };
                let request = s.iallreduce(&mut data, sum_then(action));
                s.wait_any(&[&request])?;
                if fails {
                    Err(Error::other("gave up"))
                } else {
                    Ok(())
                }
            });
            assert_eq!((left.is_err(), data), (fails, [2]));
            world.send(world.rank(), Tag(0), &[1u8])?;
            assert!(world.recv_vec::<u8>(Any, Tag(0))?.0 == [1] && late == [0]);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn the_first_error_wins_and_wakes_ranks_that_wait_or_poll() {
    let result = local(4, |world| match world.rank() {
        0 => world.barrier(),
        1 => loop {
            world.try_probe(Any, Any)?;
        },
        2 => Err(Error::other("the first")),
        _ => Ok(()),
    });
    assert_eq!(result.unwrap_err().to_string(), "the first");
    assert_error(
        local(0, |_| Ok(())),
        ErrorKind::InvalidArgument,
        "1 to 4096 ranks",
    );
}

#[test]
fn communicators_keep_their_messages_apart_and_fail_once_outlived() {
    thread_local!(static KEPT: std::cell::RefCell<Option<Comm>> = const { std::cell::RefCell::new(None) });
    local(4, |world| {
        let (twin, node) = (world.duplicate()?, world.split_by_node()?);
        world.send(world.rank(), Tag(0), &[1u8])?;
        twin.send(world.rank(), Tag(0), &[2u8])?;
        assert_eq!(
            (
                twin.recv_vec::<u8>(Any, Any)?.0,
                world.recv_vec::<u8>(Any, Any)?.0
            ),
            (vec![2], vec![1])
        );
        assert_eq!(
            (
                node.allreduce_one(1, Sum)?,
                world.allreduce_one([0u8; 0], |a, _| a)?
            ),
            (4, [])
        );
        Ok(())
    })
    .unwrap();
    // This is the only test of this process that may call `run`.
    rmpi::run(|world| world.duplicate().map(|comm| KEPT.set(Some(comm)))).unwrap();
    assert_error(
        KEPT.take().unwrap().barrier(),
        ErrorKind::Finalized,
        "already left",
    );
}

#[test]
fn a_stuck_scope_and_a_mismatch_name_their_lines() {
    let line = line!();
    let stuck = local(2, |world| {
        let mut never = [0u8];
        world.scope(|s| {
            s.irecv(Any, Tag(0), &mut never);
            Ok(())
        })
    });
    assert_error(stuck, ErrorKind::Deadlock, &format!("api.rs:{}", line + 4));
    let line = line!();
    let mismatched = local(2, |world| {
        world.allreduce(&mut vec![0; 1 + world.rank()], Sum)
    });
    assert_error(
        mismatched,
        ErrorKind::CollectiveMismatch,
        &format!("in allreduce, at {}:{}", file!(), line + 2),
    );
}

/// Among this many ranks the reply buffers of two are shorter than a fragment of a long message.
#[test]
fn a_long_answer_follows_messages_of_any_length() {
    local(17, |world| {
        let (peer, answer) = (world.rank() ^ 1, vec![7u8; 1 << 20]);
        for bytes in (7..17)
            .map(|shift| 1 << shift)
            .filter(|_| peer < world.size())
        {
            if peer % 2 == 0 {
                (0..40).try_for_each(|_| world.send(peer, Tag(0), &answer[..bytes]))?;
                assert!(world.recv_vec::<u8>(peer, Tag(1))?.0 == answer);
            } else {
                (0..40).try_for_each(|_| world.recv_vec::<u8>(peer, Tag(0)).map(drop))?;
                world.send(peer, Tag(1), &answer)?;
            }
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn differing_counts_are_a_mismatch() {
    let result = local(3, |world| {
        world.gatherv(0, &[1u16; 2][..1 + world.rank() / 2], &mut [0; 3], &[1; 3])
    });
    assert_error(
        result,
        ErrorKind::CollectiveMismatch,
        "expected 1 u16, but rank 2 called gatherv of u16, root 0 and sent 2 u16",
    );
}

/// The third long message makes its receiver tell the sender how to send more, and here there is no room for that.
#[test]
fn a_message_that_has_arrived_needs_nothing_more_of_its_sender() {
    let (meeting, is_received) = (Barrier::new(2), [(); 3].map(|()| AtomicBool::new(false)));
    local(2, |world| {
        for is_received in &is_received {
            let mut data = vec![world.rank() as u8; 160 << 10];
            if world.rank() == 0 {
                world.scope(|s| {
                    s.isend(1, Tag(0), &data);
                    world.send(1, Tag(1), &[0u8]).map(|()| _ = meeting.wait())
                })?;
                meeting.wait();
                let start = Instant::now();
                // Relaxed: the flag guards no other memory.
                while !is_received.load(Relaxed) {
                    assert!(
                        start.elapsed().as_secs() < 60,
                        "the receive waits for a rank that computes"
                    );
                    std::thread::yield_now();
                }
                (0..300).try_for_each(|_| world.recv(1, Tag(2), &mut [0u8]).map(drop))?;
            } else {
                world.scope(|s| {
                    let long = s.irecv(0, Tag(0), &mut data);
                    world.recv(0, Tag(1), &mut [0u8])?;
                    assert!(!long.is_done());
                    (0..2).for_each(|_| _ = meeting.wait());
                    (0..300).for_each(|_| _ = s.isend(0, Tag(2), &[0u8]));
                    long.wait().map(|_| is_received.store(true, Relaxed))
                })?;
                assert!(data.iter().all(|&byte| byte == 0));
            }
        }
        Ok(())
    })
    .unwrap();
}
