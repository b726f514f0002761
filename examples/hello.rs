//! Every rank says who and where it is.

fn main() -> rmpi::Result<()> {
    rmpi::run(|world| {
        println!(
            "hello from rank {} of {} on {}",
            world.rank(),
            world.size(),
            world.route(world.rank())?.host
        );
        Ok(())
    })
}
