//! Jobs under real Slurm and Grid Engine. `ssh` is made to fail, so the schedulers' own ways must be used.

use crate::harness::Rig;
use crate::programs::recipe;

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
    for pmi in ["pmi2", "pmix"] {
        rig.run(&format!("srun --mpi={pmi} -N2 -n4 conformance 1 1000000"))
            .printed(&[CONFORMS]);
        rig.run(&format!("srun --mpi={pmi} -N2 -n3 scenario nodes"))
            .printed(&["[2, 2, 1]"]);
        let failed = rig.run(&format!("srun --mpi={pmi} -N2 -n4 scenario error"));
        assert!(
            failed.status != 0
                && failed
                    .err
                    .contains("rank 3 on n2 returned an error: out of cheese"),
            "{failed:#?}"
        );
        rig.run(&format!(
            "srun --mpi={pmi} -N2 -n40 --overcommit scenario unreceived"
        ))
        .exited(0, &["never received"]);
        let stripped = rig.run(&format!("srun --mpi={pmi} -n2 env -i $BIN/examples/hello"));
        assert_eq!(stripped.exited(1, &["keep PMI_* and PMIX_*"]).out, "");
        rig.run(&format!(
            "srun --mpi={pmi} -n1 sh -c 'env -i $BIN/scenario nodes; true'"
        ))
        .printed(&["[1]"]);
    }
    rig.run("cd $(mktemp -d); sbatch -QW -n2 -o out --wrap 'exec env -i $BIN/scenario nodes'; cat out; rm -r $PWD")
        .printed(&["[1]"]);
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

#[test]
#[ignore = "needs the hosts of tests/run"]
fn one_job_step_starts_all_agents_with_all_their_nodes_cpus() {
    let rig = Rig::hosts();
    let spy = "printf '#!/bin/sh\\necho \"srun $SLURM_EXTERNAL_LAUNCHER$SLURM_CPUS_PER_TASK\" >>log; exec /usr/bin/srun \"$@\"' >srun; chmod +x srun";
    let job = "rmpirun sh -c 'echo $SLURM_STEP_ID $SLURM_CPUS_PER_TASK'";
    rig.run(&format!(
        "{NO_SSH} {spy}; salloc -Q -N2 -n2 -c2 {job}; cat log"
    ))
    .printed(&["0 2", "0 2", "srun 1"]);

    let _firewall = rig.with(
        "nft 'add table inet rig; add chain inet rig in { type filter hook input priority 0; }; add rule inet rig in tcp dport 20000-20009 reject'",
        "nft delete table inet rig",
    );
    rig.run("salloc -Q -N2 -n2 rmpirun --port-range 20000-20009 scenario nodes")
        .exited(
            0,
            &[
                "starting a job step for each node",
                "cannot reach rmpirun at",
            ],
        )
        .printed(&["[1, 1]"]);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn several_programs_and_heterogeneous_jobs_run_under_slurm() {
    let rig = Rig::hosts();
    rig.run("salloc -Q -N2 -n4 rmpirun -n 1 scenario nodes : -n 3 env scenario nodes")
        .printed(&["[2, 2, 2, 2]"]);
    rig.run("salloc -Q -N1 -n1 -w n1 : -N1 -n2 -w n2 rmpirun scenario nodes")
        .printed(&["[1, 2, 2]"]);
    let script = "echo -e '#!/bin/sh\\nrmpirun scenario nodes' >job";
    rig.run(&format!(
        "{NO_SSH} {script}; sbatch -Q --wait -o out -N1 -n2 -w n1 : -N1 -n1 -w n2 job; cat out"
    ))
    .printed(&["[2, 2, 1]"]);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn a_batch_job_shows_its_ranks_to_status_and_to_scancel() {
    let job = Rig::hosts().run(&format!(
        "{NO_SSH} id=$(sbatch --parsable -N2 -n3 -o out --wrap 'rmpirun scenario straggle 600000')
         until [[ $(grep -sc ready out) = 3 ]]; do sleep 0.1; done
         until /usr/bin/ssh n2 $BIN/rmpirun --status | grep 'ranks 0-1  barrier'; do :; done
         scancel --signal=QUIT $id; until grep 'ranks are at' out; do sleep 0.1; done
         /usr/bin/ssh n1 $BIN/rmpirun --status | grep -o 'rank 2     running'; scancel $id; rmpirun --status"
    ));
    assert_eq!(job.exited(1, &["no job of yours"]).out.lines().count(), 3);
}

#[test]
#[ignore = "needs the hosts of tests/run"]
fn the_manuals_job_scripts_run() {
    for (words, submit, expected) in [
        (
            "--ntasks-per-node=2",
            "sbatch -Q --wait",
            "report: 4 ranks on 2 nodes",
        ),
        ("#$ -pe", "qsub -sync y -j y", "report: 4 ranks on 2 nodes"),
        (
            "OMP_NUM_THREADS",
            "sbatch -Q --wait",
            "rank 1 on n2 is bound to CPUs",
        ),
    ] {
        let script = recipe(words);
        let line = format!(
            "{NO_SSH} ln -s $BIN/examples/pi app; cat >job <<'END'\n{script}END\n{submit} -o out job; cat out >&2"
        );
        Rig::hosts()
            .run(&line)
            .exited(0, &[expected, "pi is about 3.14"]);
    }
}
