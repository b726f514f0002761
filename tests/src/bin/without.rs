//! `without CALL PROGRAM...` runs it under a seccomp filter that refuses that system call, as a container's does.

use std::io::Error;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::libc::{self, BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

fn main() {
    let call = match std::env::args().nth(1).as_deref() {
        Some("userfaultfd") => libc::SYS_userfaultfd,
        Some("sched_setaffinity") => libc::SYS_sched_setaffinity,
        other => panic!("there is no filter for {other:?}"),
    };
    let instruction = |code: u32, k: u32, jf| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ, call as u32, 1),
        instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the program and its instructions are alive, and the kernel copies them.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(status, 0, "{}", Error::last_os_error());
    let words: Vec<_> = std::env::args_os().skip(2).collect();
    panic!("{}", Command::new(&words[0]).args(&words[1..]).exec());
}
