//! Each collective once, for its blocking, its scoped and its owned form: this checks the lengths, and calls the engine.

use std::marker::PhantomData;
use std::sync::Arc;

use rmpi_engine::{
    Communicator, Element, Engine, Mode, Parts, RawSpan, RawSpanMut, RecvBuffer, Reducer,
    SendBuffer,
};

use crate::Pod;

pub type Checked<T> = rmpi_engine::Result<T>;

/// What a call works on. In place, the input is the output.
#[derive(Clone, Copy)]
pub struct Operands {
    input: SendBuffer,
    output: RecvBuffer,
    input_len: usize,
    output_len: usize,
    element_bytes: usize,
    pub element: Element,
    /// Only a reduction looks at it.
    reducer: Reducer,
}

impl Operands {
    /// # Safety
    /// The buffers, and any function of the reducer, must be left to the engine until the call has ended or the job has.
    #[inline(always)]
    pub unsafe fn new<T: Pod>(input: Option<&[T]>, output: &mut [T], reducer: Reducer) -> Self {
        let output_len = output.len();
        // SAFETY: the caller's.
        let (input_span, output) =
            unsafe { (input.map(|it| RawSpan::of(it)), RawSpanMut::of(output)) };
        Self {
            input: input_span.unwrap_or(output.span()).into(),
            output: output.into(),
            input_len: input.map_or(output_len, <[T]>::len),
            output_len,
            element_bytes: size_of::<T>(),
            element: Element::of::<T>(),
            reducer,
        }
    }
}

pub trait Body<M: Mode>:
    FnOnce(&mut Engine, &Arc<Communicator>, Operands) -> Checked<M::Output>
{
}

impl<M: Mode, F: FnOnce(&mut Engine, &Arc<Communicator>, Operands) -> Checked<M::Output>> Body<M>
    for F
{
}

/// A collective with all its arguments but the operands.
pub struct Call<M, F>(pub F, PhantomData<M>);

#[inline(always)]
fn call<M: Mode, F>(body: F) -> Call<M, F>
where
    F: FnOnce(&mut Engine, &Arc<Communicator>, Operands) -> Checked<M::Output>,
{
    Call(body, PhantomData)
}

/// Fails unless the buffer called `name` has `wanted` elements.
#[inline]
fn check_length(engine: &Engine, name: &str, len: usize, wanted: usize) -> Checked<()> {
    if len == wanted {
        return Ok(());
    }
    Err(engine.invalid(format_args!(
        "`{name}` has {len} elements, but must have {wanted}"
    )))
}

/// A buffer with a part for each rank.
struct Whole<'a> {
    name: &'a str,
    len: usize,
    element_bytes: usize,
    /// Absent if the parts are equal.
    counts: Option<&'a [usize]>,
    /// The elements of this rank's part.
    own: usize,
}

impl Whole<'_> {
    /// Its parts. It is looked at only on the `root`.
    #[inline(always)]
    fn parts(self, engine: &Engine, comm: &Communicator, root: usize) -> Checked<Parts> {
        let Self { name, len, own, .. } = self;
        match (comm.rank() == root, self.counts) {
            (true, Some(counts)) => return self.varying(engine, comm, counts),
            (false, Some(_)) => return Ok(Parts::Varying(Vec::new())),
            (true, None) => check_length(engine, name, len, own.saturating_mul(comm.size()))?,
            (false, None) => {}
        }
        Ok(Parts::Even(own * self.element_bytes))
    }

    fn varying(&self, engine: &Engine, comm: &Communicator, counts: &[usize]) -> Checked<Parts> {
        check_length(engine, "counts", counts.len(), comm.size())?;
        let total = counts
            .iter()
            .fold(0, |sum, count| count.saturating_add(sum));
        check_length(engine, self.name, self.len, total)?;
        let Self { own, .. } = *self;
        match counts[comm.rank()] {
            count if count == own => Ok(Parts::packed(
                counts.iter().map(|it| it * self.element_bytes),
            )),
            count => Err(engine.invalid(format_args!(
                "the count for rank {} is {count}, but its own part has {own} elements",
                comm.rank()
            ))),
        }
    }
}

impl Operands {
    #[inline(always)]
    fn whole_input<'a>(&self, name: &'a str, counts: Option<&'a [usize]>, own: usize) -> Whole<'a> {
        Whole {
            name,
            len: self.input_len,
            element_bytes: self.element_bytes,
            counts,
            own,
        }
    }

    #[inline(always)]
    fn whole_output<'a>(
        &self,
        name: &'a str,
        counts: Option<&'a [usize]>,
        own: usize,
    ) -> Whole<'a> {
        Whole {
            len: self.output_len,
            ..self.whole_input(name, counts, own)
        }
    }
}

#[inline(always)]
pub fn broadcast<M: Mode>(root: usize) -> Call<M, impl Body<M>> {
    call(move |engine, comm, it| engine.broadcast::<M>(comm, root, it.element, it.output))
}

#[inline(always)]
pub fn allreduce<M: Mode>() -> Call<M, impl Body<M>> {
    call(|engine, comm, it| {
        check_length(engine, "input", it.input_len, it.output_len)?;
        engine.allreduce::<M>(comm, it.input, it.output, it.reducer)
    })
}

pub fn reduce<M: Mode>(root: usize) -> Call<M, impl Body<M>> {
    call(move |engine, comm, it| engine.reduce::<M>(comm, root, it.input, it.output, it.reducer))
}

pub fn scan<M: Mode>() -> Call<M, impl Body<M>> {
    call(|engine, comm, it| engine.scan::<M>(comm, it.input, it.output, it.reducer))
}

pub fn exclusive_scan<M: Mode>() -> Call<M, impl Body<M>> {
    call(|engine, comm, it| engine.exclusive_scan::<M>(comm, it.input, it.output, it.reducer))
}

pub fn reduce_scatter<M: Mode>(counts: Option<&[usize]>) -> Call<M, impl Body<M>> {
    call(move |engine, comm, it| {
        let parts =
            it.whole_input("input", counts, it.output_len)
                .parts(engine, comm, comm.rank())?;
        engine.reduce_scatter::<M>(comm, it.input, &parts, it.output, it.reducer)
    })
}

pub fn gather<M: Mode>(root: usize, counts: Option<&[usize]>) -> Call<M, impl Body<M>> {
    call(move |engine, comm, it| {
        let parts = it
            .whole_output("all", counts, it.input_len)
            .parts(engine, comm, root)?;
        engine.gather::<M>(comm, root, it.element, it.input, it.output, &parts)
    })
}

pub fn scatter<M: Mode>(root: usize, counts: Option<&[usize]>) -> Call<M, impl Body<M>> {
    call(move |engine, comm, it| {
        let parts = it
            .whole_input("all", counts, it.output_len)
            .parts(engine, comm, root)?;
        engine.scatter::<M>(comm, root, it.element, it.input, &parts, it.output)
    })
}

pub fn allgather<M: Mode>(counts: Option<&[usize]>) -> Call<M, impl Body<M>> {
    call(move |engine, comm, it| {
        let parts =
            it.whole_output("all", counts, it.input_len)
                .parts(engine, comm, comm.rank())?;
        engine.allgather::<M>(comm, it.element, it.input, it.output, &parts)
    })
}

#[inline(always)]
pub fn alltoall<M: Mode>() -> Call<M, impl Body<M>> {
    call(|engine, comm, it| {
        let own = it.input_len.div_ceil(comm.size());
        let parts = it
            .whole_input("input", None, own)
            .parts(engine, comm, comm.rank())?;
        check_length(engine, "output", it.output_len, it.input_len)?;
        engine.alltoall::<M>(comm, it.element, (it.input, &parts), (it.output, &parts))
    })
}

pub fn alltoallv<M: Mode>(
    input_counts: &[usize],
    output_counts: &[usize],
) -> Call<M, impl Body<M>> {
    call(move |engine, comm, it| {
        let me = comm.rank();
        let own = input_counts.get(me).copied().unwrap_or(0);
        let sent = it
            .whole_input("input", Some(input_counts), own)
            .parts(engine, comm, me)?;
        let received = it
            .whole_output("output", Some(output_counts), own)
            .parts(engine, comm, me)?;
        engine.alltoall::<M>(comm, it.element, (it.input, &sent), (it.output, &received))
    })
}
