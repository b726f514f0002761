//! Runs the conformance suite as a job: `conformance [SEED [MAX_BYTES]]`.

fn main() -> rmpi::Result<()> {
    let argument = |index: usize, default: usize| {
        std::env::args()
            .nth(index)
            .map_or(Ok(default), |text| text.parse())
            .map_err(rmpi::Error::other)
    };
    rmpi::run(|world| {
        let seed = argument(1, 1)?;
        rmpi_tests::conformance(world, seed as u64, argument(2, 16 << 20)?.max(1024))?;
        let route = world.route(world.size() - 1)?;
        if world.rank() == 0 {
            println!(
                "{} ranks conform over {} with seed {seed}",
                world.size(),
                route.transport
            );
        }
        Ok(())
    })
}
