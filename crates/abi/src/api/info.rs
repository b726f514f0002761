//! Info objects. Any thread may use them, before `MPI_Init` too.

use std::ffi::{c_char, c_int};
use std::os::unix::ffi::OsStringExt;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use indexmap::IndexMap;
use rmpi_engine::system;

use crate::call::Mpi;
use crate::constants::INFO_NULL;
use crate::count;
use crate::failure::{Class, Outcome};
use crate::identity::PROCESS;
use crate::pointer::Pointer;
use crate::table::{Table, kind};

const INFO_ENV: usize = 0x131;
/// With the zero at the end.
const MAX_KEY: usize = 256;
pub const MAX_VALUE: usize = 1024;

#[derive(Clone, Default)]
pub struct Info(IndexMap<Vec<u8>, Vec<u8>>);

impl Info {
    pub fn put(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.0.insert(key.into(), value.into());
    }

    /// How the process was started.
    fn of_environment() -> Self {
        let mut info = Self::default();
        let mut words = std::env::args_os().map(OsStringExt::into_vec);
        info.put("command", words.next().unwrap_or_default());
        info.put("argv", words.collect::<Vec<_>>().join(&b' '));
        info.put("host", system::hostname());
        if let Ok(folder) = std::env::current_dir() {
            info.put("wdir", folder.into_os_string().into_vec());
        }
        if let Some(process) = PROCESS.get() {
            info.put("maxprocs", process.world.size.to_string());
        }
        for value in info.0.values_mut() {
            value.truncate(MAX_VALUE - 1);
        }
        info
    }
}

type Infos = Table<Info, { kind::INFO }>;

fn infos() -> MutexGuard<'static, Infos> {
    static INFOS: LazyLock<Mutex<Infos>> = LazyLock::new(Mutex::default);
    INFOS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn register(info: Info, made: Pointer<usize>) -> Outcome {
    made.set(infos().add(info))
}

fn change<R>(handle: usize, change: impl FnOnce(&mut Info) -> R) -> Outcome<R> {
    infos().with(handle, change).ok_or_else(|| match handle {
        INFO_ENV => Class::Info.because("MPI_INFO_ENV cannot be changed"),
        _ => Class::Info.because(format_args!("{handle:#x} is no info object")),
    })
}

fn read<R>(handle: usize, read: impl FnOnce(&Info) -> R) -> Outcome<R> {
    match handle {
        INFO_ENV => Ok(read(&Info::of_environment())),
        _ => change(handle, |info| read(info)),
    }
}

/// The value of `key` in hints that may be `MPI_INFO_NULL`.
pub fn hint(handle: usize, key: &str) -> Outcome<Option<Vec<u8>>> {
    match handle {
        INFO_NULL => Ok(None),
        _ => read(handle, |info| info.0.get(key.as_bytes()).cloned()),
    }
}

pub fn check_hints(handle: usize) -> Outcome {
    hint(handle, "").map(drop)
}

fn checked_key(key: Pointer<c_char>) -> Outcome<Vec<u8>> {
    let key = key.get_text()?;
    if !(1..MAX_KEY).contains(&key.len()) {
        return Err(Class::InfoKey.because(format_args!(
            "a key has 1 to {} characters, not {}",
            MAX_KEY - 1,
            key.len()
        )));
    }
    Ok(key)
}

/// Looks `key` up, sets `flag`, and lets `store` have the value if there is one.
fn look_up(
    handle: usize,
    key: Pointer<c_char>,
    flag: Pointer<c_int>,
    store: impl FnOnce(Vec<u8>) -> Outcome,
) -> Outcome {
    let key = checked_key(key)?;
    let value = read(handle, |info| info.0.get(&key).cloned())?;
    flag.set(value.is_some().into())?;
    value.map_or(Ok(()), store)
}

pub fn info_create(made: Pointer<usize>) -> Outcome {
    register(Info::default(), made)
}

pub fn info_create_env(
    _argc: c_int,
    _argv: Pointer<Pointer<c_char>>,
    made: Pointer<usize>,
) -> Outcome {
    info_dup(INFO_ENV, made)
}

pub fn info_dup(handle: usize, made: Pointer<usize>) -> Outcome {
    register(read(handle, Info::clone)?, made)
}

pub fn info_free(info: Pointer<usize>) -> Outcome {
    if infos().remove(info.get()?).is_none() {
        return Err(Class::Info.because("this is no info object that can be freed"));
    }
    info.set(INFO_NULL)
}

pub fn info_set(handle: usize, key: Pointer<c_char>, value: Pointer<c_char>) -> Outcome {
    let key = checked_key(key)?;
    let value = value.get_text()?;
    if value.len() > MAX_VALUE {
        return Err(Class::InfoValue.because(format_args!(
            "a value has at most {MAX_VALUE} characters, not {}",
            value.len()
        )));
    }
    change(handle, |info| info.put(key, value))
}

pub fn info_delete(handle: usize, key: Pointer<c_char>) -> Outcome {
    let key = checked_key(key)?;
    match change(handle, |info| info.0.shift_remove(&key))? {
        Some(_) => Ok(()),
        None => {
            Err(Class::InfoNoKey
                .because(format_args!("there is no key \"{}\"", key.escape_ascii())))
        }
    }
}

pub fn info_get(
    handle: usize,
    key: Pointer<c_char>,
    length: c_int,
    text: Pointer<c_char>,
    flag: Pointer<c_int>,
) -> Outcome {
    let room = count::checked(length)? + 1;
    look_up(handle, key, flag, |value| {
        text.set_text(value, room).map(drop)
    })
}

pub fn info_get_string(
    handle: usize,
    key: Pointer<c_char>,
    room: Pointer<c_int>,
    text: Pointer<c_char>,
    flag: Pointer<c_int>,
) -> Outcome {
    look_up(handle, key, flag, |value| {
        if let given @ 1.. = count::checked(room.get()?)? {
            text.set_text(&value, given)?;
        }
        room.set(value.len() as c_int + 1)
    })
}

pub fn info_get_valuelen(
    handle: usize,
    key: Pointer<c_char>,
    length: Pointer<c_int>,
    flag: Pointer<c_int>,
) -> Outcome {
    look_up(handle, key, flag, |value| length.set(value.len() as c_int))
}

pub fn info_get_nkeys(handle: usize, keys: Pointer<c_int>) -> Outcome {
    keys.set(read(handle, |info| info.0.len())? as c_int)
}

pub fn info_get_nthkey(handle: usize, index: c_int, text: Pointer<c_char>) -> Outcome {
    let nth = |info: &Info| Some(info.0.get_index(index as usize)?.0.clone());
    let key = read(handle, nth)?
        .ok_or_else(|| Class::Arg.because(format_args!("there is no key number {index}")))?;
    text.set_text(key, MAX_KEY).map(drop)
}

/// It lists the kinds of hardware that a communicator can be split by, and rmpi offers none.
pub fn get_hw_resource_info(_mpi: Mpi, made: Pointer<usize>) -> Outcome {
    info_create(made)
}
