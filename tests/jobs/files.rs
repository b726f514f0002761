//! Files, from Rust and from C. `tests/c/faulty_disk.c` makes single system calls fail.

use std::fs;
use std::io::ErrorKind::{NotFound, UnexpectedEof};
use std::os::unix::fs::PermissionsExt;

use fastrand::Rng;
use rmpi::{Block, ErrorKind, File, View, ViewMut, local};

use crate::api::assert_error;
use crate::c::{with_prefix, with_program};
use crate::harness::{Finished, Rig};

/// Runs `line` with `./t` from views.c, and with `$FAULTY` as the way to start a program on a faulty disk.
fn with_faulty_disk(line: &str) -> Finished {
    with_program(
        "views",
        &format!(
            "cc -shared -fPIC $C/faulty_disk.c -o f.so && FAULTY=\"env LD_PRELOAD=$PWD/f.so\" || exit; {line}"
        ),
    )
}

#[test]
fn random_views_give_the_file_of_a_sequential_writer() {
    with_faulty_disk(
        "for n in {1..12}; do rmpirun -n $n ./t random $((80 / n + 6)) || exit; done &&
         rmpirun -n 3 --transport tcp --data-net lo ./t random 30 && FAULT=stutter rmpirun -n 3 $FAULTY ./t random 10",
    )
    .succeeded();
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn uneven_nodes_share_a_file_and_a_local_one_is_refused() {
    let _rig = Rig::hosts();
    let on_hosts = |line: &str| {
        with_program(
            "views",
            &format!("$ROOT/tests/rig/hosts on head sh -c \"cd $PWD && {line}\""),
        )
    };
    on_hosts(
        "rmpirun -H head:5,n1,n2:2 ./t random 12 && rmpirun -H n1,n2:3 --map-by node ./t random 20",
    )
    .succeeded();
    // Each host has its own /run. The second time, all have a file of that name.
    for before in ["true", "rmpirun -H head,n1 touch /run/local"] {
        let refused = on_hosts(&format!("{before} && FILE=/run/local rmpirun -x FILE -H head,n1 ./t fails 23; ls /run; rmpirun -H head,n1 rm -f /run/local")).succeeded();
        assert!(
            refused
                .out
                .contains("/run/local is not the same file for rank 1 on n1"),
            "{refused:#?}"
        );
        assert_eq!(refused.out.contains("\nlocal\n"), before != "true");
    }
    on_hosts("rmpirun -H head,n1 checkpoint /run/state 1")
        .failed(1, &["File::create: /run/state is not the same file"]);
}

#[test]
#[ignore = "needs the guests of tests/run"]
fn a_checkpoint_on_the_guests_own_disks_is_refused() {
    let rig = Rig::guests();
    rig.run("rmpirun -H node1,node2 checkpoint /tmp/state 1")
        .failed(1, &["/tmp/state is not the same file for rank 1 on node2"]);
}

#[test]
fn long_calls_need_few_system_calls_and_little_memory() {
    let counted =
        with_faulty_disk("FAULT=count rmpirun -n 3 $FAULTY ./t small_pieces 20").succeeded();
    let calls: u64 = counted
        .out
        .lines()
        .map(|it| it.parse::<u64>().unwrap())
        .sum();
    // 60 MiB are written and read.
    assert!((1..=2 * 2 * 60).contains(&calls), "{calls}");
    with_program(
        "views",
        "./t one_piece 2100 && rmpirun -n 2 ./t small_pieces 64 && rmpirun -n 2 ./t converted 64",
    )
    .succeeded();
}

#[test]
fn mistakes_fail_on_all_ranks_and_atomic_mode_mixes_nothing() {
    with_program(
        "views",
        "rmpirun -n 3 ./t mistakes 0 && rmpirun -n 3 ./t atomic 300",
    )
    .succeeded();
}

#[test]
fn a_system_call_that_fails_on_one_rank_fails_the_call_on_all() {
    for (fault, class, words) in [
        (
            "pwrite 1 122",
            44,
            "MPI_File_write_all: rank 1 on HOST cannot write to data: Disk quota exceeded",
        ),
        (
            "pwrite 2 28",
            41,
            "MPI_File_write_all: rank 1 on HOST cannot write to data: No space left",
        ),
        (
            "pread 2 5",
            35,
            "MPI_File_read_at_all: rank 1 on HOST cannot read data: Input/output error",
        ),
        (
            "pwrite 50 28",
            41,
            "MPI_Wait: rank 1 on HOST cannot write to data: No space left",
        ),
        (
            "fsync 1 5",
            35,
            "MPI_File_sync: rank 1 on HOST cannot sync data: Input/output error",
        ),
        (
            "close 1 122",
            44,
            "MPI_File_close: rank 1 on HOST cannot close data: Disk quota exceeded",
        ),
    ] {
        let line = format!(
            "FAULT='{fault}' FAULT_RANK=1 rmpirun -n 3 $FAULTY ./t fails {class} | sed \"s/$(hostname)/HOST/\""
        );
        let job = with_faulty_disk(&line).succeeded();
        assert!(job.out.contains(words), "{job:#?}");
        assert_eq!(
            job.err.contains("warning: MPI_File_"),
            !fault.starts_with("pread"),
            "{job:#?}"
        );
    }
    with_program("views", "FILE=no/folder rmpirun -n 3 ./t fails 42").succeeded();
}

#[test]
#[ignore = "needs root; tests/run runs it"]
fn a_full_disk_and_a_denied_permission_lose_nothing() {
    let on_small_disk = |line: &str| {
        with_program(
            "views",
            &format!(
                "mkdir small && unshare -m bash -c 'mount -t tmpfs -o size=4m none small && {line}'"
            ),
        )
    };
    on_small_disk("FILE=small/data rmpirun -n 4 ./t fails 41")
        .exited(0, &["cannot write to small/data: No space left"]);
    on_small_disk("mount -o remount,ro small && FILE=small/data rmpirun -n 2 ./t fails 45")
        .succeeded();
    on_small_disk("chmod 500 small && FILE=small/data setpriv --bounding-set -dac_override rmpirun -n 2 ./t fails 20").succeeded();
    // One checkpoint fits, but not its successor beside it.
    let job = on_small_disk(
        "rmpirun -n 3 checkpoint small/state 2; ls -A small; rmpirun -n 2 checkpoint small/state 1",
    );
    let job = job.exited(
        0,
        &[
            "write_block: rank ",
            "cannot write to small/state: No space left",
        ],
    );
    assert!(
        job.out.starts_with("state\nwent on after step 1;"),
        "{job:#?}"
    );
}

#[test]
fn a_job_that_is_killed_anywhere_leaves_one_whole_checkpoint() {
    let job = with_faulty_disk(
        "checkpoint old 1 && checkpoint new 2 && mkdir d && for rank in 0 1; do for n in {1..99}; do
           cp old d/state
           FAULT=\"any $n kill\" FAULT_RANK=$rank rmpirun -n 3 $FAULTY checkpoint d/state 2 && break
           { cmp -s old d/state && echo old; } || { cmp new d/state && echo new; } || exit
           test $(ls -A d) = state || exit
         done; cmp new d/state || exit; done",
    )
    .succeeded();
    assert!(
        job.out.matches("old\n").count() > 8 && job.out.contains("new\n"),
        "{job:#?}"
    );
}

#[test]
fn a_checkpoint_restarts_on_other_ranks_and_survives_a_failed_commit() {
    with_prefix("checkpoint one 5 && for n in 4 7 2; do rmpirun -n $n checkpoint many $((++step * 2 - 1)); done && cmp one many").succeeded();
    for (fault, verb) in [
        ("fsync 1 5", "sync"),
        ("close 1 28", "close"),
        ("rename 1 13", "replace"),
    ] {
        let line = format!(
            "mkdir d && checkpoint d/s 1 && cp d/s old; FAULT='{fault}' rmpirun -n 2 $FAULTY checkpoint d/s 2; cmp old d/s && test $(ls -A d) = s"
        );
        with_faulty_disk(&line).exited(0, &["commit: rank 0 on ", &format!("cannot {verb} d/s: ")]);
    }
}

#[test]
fn a_wait_for_the_disk_is_shown_and_is_no_deadlock() {
    let job = with_faulty_disk(
        "FAULT='pwrite 1 hang' FAULT_RANK=1 rmpirun -n 3 --timeout 6 $FAULTY checkpoint state 1 >out &
         until grep -qs hanging out || ! kill -0 $!; do sleep 0.1; done; rmpirun --status; wait $!",
    );
    let words = "write_block, waiting for the disk: state";
    assert!(job.exited(124, &[words]).out.contains(words));
    with_prefix("rmpirun -n 2 --report checkpoint state 2").exited(
        0,
        &["waited for the disk", "0 B read  4.6 MiB written  state"],
    );
}

#[test]
fn random_blocks_and_ordered_items_come_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("data");
    for seed in 0..40 {
        let mut random = Rng::with_seed(seed);
        let global: Vec<usize> = (0..random.usize(1..=3))
            .map(|_| random.usize(1..60))
            .collect();
        let elements: usize = global.iter().product();
        let ranks = random.usize(1..=5);
        // A box, and the index of each of its elements.
        let block = |salt: usize| {
            let mut random = Rng::with_seed(seed * 100 + salt as u64);
            let corner: Vec<_> = global.iter().map(|&it| random.usize(..it)).collect();
            let shape: Vec<_> = global
                .iter()
                .zip(&corner)
                .map(|(all, first)| random.usize(..=all - first))
                .collect();
            let indices = (0..global.len()).fold(vec![0], |outer: Vec<u32>, axis| {
                let (length, own) = (
                    global[axis] as u32,
                    corner[axis] as u32..(corner[axis] + shape[axis]) as u32,
                );
                outer
                    .iter()
                    .flat_map(|row| own.clone().map(move |it| row * length + it))
                    .collect()
            });
            (
                Block {
                    global: global.clone(),
                    corner,
                    shape,
                },
                indices,
            )
        };
        let mut expected: Vec<u32> = (0..ranks as u32)
            .flat_map(|rank| vec![rank; rank as usize])
            .collect();
        let header = expected.len();
        expected.resize(header + elements, 0);
        for index in (0..ranks).flat_map(|rank| block(rank).1) {
            expected[header + index as usize] = index;
        }
        local(ranks, |world| {
            let rank = world.rank();
            let mut file = File::create(world, &path)?;
            let own = file.write_ordered(&vec![rank as u32; rank])?;
            assert_eq!(own.start, 4 * (0..rank as u64).sum::<u64>(), "seed {seed}");
            let (own, indices) = block(rank);
            let doubled: Vec<u32> = indices.iter().flat_map(|&it| [it, !0]).collect();
            file.write_block(own, View::strided(&doubled, 0, &[(indices.len(), 2)])?)?;
            file.commit()?;

            let mut file = File::open(&world.share()?, &path)?;
            assert_eq!(file.len()?, 4 * expected.len() as u64, "seed {seed}");
            file.seek(4 * header as u64)?;
            let (wanted, indices) = block(50 + rank);
            let mut doubled = vec![7; 2 * indices.len()];
            file.read_block(
                wanted,
                ViewMut::strided(&mut doubled, 0, &[(indices.len(), 2)])?,
            )?;
            assert!(
                doubled.into_iter().eq(indices
                    .iter()
                    .flat_map(|&it| [expected[header + it as usize], 7])),
                "seed {seed}"
            );
            let error = file
                .read_ordered(&mut vec![0u8; usize::from(rank == 0)])
                .unwrap_err();
            assert_eq!(
                (error.kind(), error.io_kind()),
                (ErrorKind::File, Some(UnexpectedEof)),
                "seed {seed}"
            );
            Ok(())
        })
        .unwrap();
        assert!(
            fs::read(&path).unwrap() == bytemuck::cast_slice::<_, u8>(&expected),
            "seed {seed}"
        );
    }
}

#[test]
fn only_a_commit_touches_the_path_and_it_keeps_links_and_permissions() {
    let folder = tempfile::tempdir().unwrap();
    let [real, link] = ["real", "link"].map(|name| folder.path().join(name));
    fs::write(&real, "old").unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
    std::os::unix::fs::symlink(&real, &link).unwrap();
    local(2, |world| {
        let rank = world.rank();
        assert_eq!(
            File::open(world, folder.path().join("absent"))
                .unwrap_err()
                .io_kind(),
            Some(NotFound)
        );
        assert_error(
            File::create(world, "/dev/null"),
            ErrorKind::File,
            "cannot open /dev/null",
        );
        assert_error(
            File::open(world, &real)?.write_ordered(b"x"),
            ErrorKind::InvalidArgument,
            "opened for reading",
        );
        File::create(world, &link)?.write_ordered(b"dropped")?;
        assert_eq!(fs::read(&link)?, b"old");

        let mut file = File::create(world, &link)?;
        let words = ["rank 1 on ", "does not lie within"][rank];
        assert_error(
            file.write_block(
                Block {
                    global: [1],
                    corner: [rank],
                    shape: [1],
                },
                b"x",
            ),
            ErrorKind::InvalidArgument,
            words,
        );
        assert_error(
            file.write_block(
                Block {
                    global: &[1 + rank],
                    corner: &[0],
                    shape: &[1],
                },
                b"x",
            ),
            ErrorKind::InvalidArgument,
            "different",
        );
        assert_error(
            file.seek(rank as u64),
            ErrorKind::InvalidArgument,
            "different",
        );
        file.write_ordered(b"new")?;
        file.commit()
    })
    .unwrap();
    assert_eq!(fs::read(&real).unwrap(), b"newnew");
    assert_eq!(
        fs::metadata(&real).unwrap().permissions().mode() & 0o777,
        0o640
    );
    assert!(link.is_symlink() && fs::read_dir(folder.path()).unwrap().count() == 2);
}

#[test]
fn a_link_to_a_file_that_is_not_there_yet_is_followed() {
    let folder = tempfile::tempdir().unwrap();
    let [real, link] = ["real", "link"].map(|name| folder.path().join(name));
    std::os::unix::fs::symlink("real", &link).unwrap();
    local(2, |world| {
        let mut file = File::create(world, &link)?;
        file.write_ordered(b"new")?;
        file.commit()
    })
    .unwrap();
    assert!(link.is_symlink() && fs::read(&real).unwrap() == b"newnew");
}
