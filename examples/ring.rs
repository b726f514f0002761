//! A token goes once round the ranks, and each adds its name: blocking sends, and receives of unknown length.

use rmpi::Tag;

const TOKEN: Tag = Tag(0);

fn main() -> rmpi::Result<()> {
    rmpi::run(|world| {
        let me = world.rank();
        let size = world.size();
        let next = (me + 1) % size;
        let previous = (me + size - 1) % size;
        let mut token = if me == 0 {
            Vec::new()
        } else {
            world.recv_vec(previous, TOKEN)?.0
        };
        token.push(me);
        world.send(next, TOKEN, &token)?;
        if me == 0 {
            let (token, _) = world.recv_vec::<usize>(previous, TOKEN)?;
            assert!(token.iter().copied().eq(0..size));
            println!("the token visited {token:?}");
        }
        Ok(())
    })
}
