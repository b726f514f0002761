//! Jobs under real Slurm and Grid Engine. `ssh` is made to fail, so the schedulers' own ways must be used.

use crate::harness::Rig;

const CONFORMS: &str = "4 ranks conform over tcp with seed 1";
const NO_SSH: &str = "cd $(mktemp -d); trap 'rm -r $PWD' EXIT; ln -s /bin/false ssh; export PATH=$PWD:$PATH LONG=$(printf %0120000d 1);";

#[test]
#[ignore = "needs the hosts of tests/run"]
fn slurm_allocations_need_no_options() {
    let rig = Rig::hosts();
    rig.run(&format!(
        "{NO_SSH} salloc -Q -N2 -n4 rmpirun conformance 1 1000000"
    ))
    .printed(&[CONFORMS]);
    rig.run(&format!(
        "{NO_SSH} sbatch -Q --wait -N2 -n3 -o out --wrap 'rmpirun scenario nodes'; cat out"
    ))
    .printed(&["[2, 2, 1]"]);
    rig.run("salloc -Q -N2 -n2 rmpirun scenario receive-first")
        .exited(1, &["deadlock"]);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn srun_works_with_pmi_and_is_refused_without() {
    let rig = Rig::hosts();
    rig.run("srun --mpi=pmi2 -N2 -n4 conformance 1 1000000")
        .printed(&[CONFORMS]);
    rig.run("srun --mpi=pmi2 -N2 -n3 scenario nodes")
        .printed(&["[2, 2, 1]"]);
    let failed = rig.run("srun --mpi=pmi2 -N2 -n4 scenario error");
    assert!(
        failed.status != 0
            && failed
                .err
                .contains("rank 3 on n2 returned an error: out of cheese"),
        "{failed:#?}"
    );
    assert_eq!(
        rig.run("srun --mpi=none -n2 hello")
            .exited(1, &["srun --mpi=pmi2"])
            .out,
        ""
    );
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn grid_engine_allocations_need_no_options() {
    let script = "export LONG=$(printf %0120000d 1); rmpirun conformance 1 1000000 && head -c 5000000 /dev/zero | rmpirun --stdin 3 sh -c \"sleep 1; wc -c\"";
    let line = format!(
        "{NO_SSH} printf '%s\\n' \"PATH=$PATH\" '{script}' >job; qsub -sync y -cwd -j y -o out -pe mpi 4 job >&2; cat out"
    );
    Rig::hosts()
        .run(&line)
        .printed(&[CONFORMS, "0", "0", "0", "5000000"]);
}
