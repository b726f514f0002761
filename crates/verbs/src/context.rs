//! An open adapter, and the conventions of libibverbs' results.
//!
//! Constructors return null and set `errno`; post, modify and destroy return the error number; polling returns a
//! negative. [`made`] and [`done`] turn each into an error that names the verb.

use std::ffi::{CStr, c_int};
use std::io;
use std::mem::zeroed;
use std::ptr::null_mut;

use crate::library::Library;
use crate::ports::{Port, Protocol};
use crate::sys::*;

fn named(verb: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{verb}: {error}"))
}

/// The result of a constructor.
pub fn made<T>(verb: &str, object: *mut T) -> io::Result<*mut T> {
    if object.is_null() {
        Err(named(verb, io::Error::last_os_error()))
    } else {
        Ok(object)
    }
}

/// The result of a verb that returns a status.
#[inline]
pub fn done(verb: &str, status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(named(verb, io::Error::last_os_error())),
        _ => Err(named(verb, io::Error::from_raw_os_error(status.abs()))),
    }
}

/// An open adapter with a protection domain, for the use of one of its ports.
pub struct Context {
    library: Library,
    context: *mut ibv_context,
    domain: *mut ibv_pd,
    port: u8,
    signals_all_sends: bool,
}

// SAFETY: libibverbs objects belong to no thread.
unsafe impl Send for Context {}

impl Context {
    pub(crate) fn open(library: Library, port: &Port) -> io::Result<Self> {
        let mut opened = Self {
            library,
            context: open_device(&library, &port.device)?,
            domain: null_mut(),
            port: port.number,
            signals_all_sends: port.protocol == Protocol::Efa,
        };
        // SAFETY: the context is open.
        opened.domain = made("ibv_alloc_pd", unsafe {
            (library.ibv_alloc_pd)(opened.context)
        })?;
        Ok(opened)
    }

    /// The library that it was opened with.
    pub fn library(&self) -> &Library {
        &self.library
    }

    /// The context itself, which stays open as long as `self`.
    pub fn raw(&self) -> *mut ibv_context {
        self.context
    }

    /// The protection domain. What is made in it must be destroyed before `self` is dropped.
    pub fn domain(&self) -> *mut ibv_pd {
        self.domain
    }

    /// The port's number.
    pub fn port(&self) -> u8 {
        self.port
    }

    /// Whether its queue pairs need `sq_sig_all`. EFA refuses a send that is not signalled.
    pub fn signals_all_sends(&self) -> bool {
        self.signals_all_sends
    }

    /// The port's present attributes.
    pub fn port_attributes(&self) -> io::Result<ibv_port_attr> {
        // SAFETY: the context is open, and zeros are a valid `ibv_port_attr`.
        unsafe {
            let mut attributes = zeroed();
            let status = (self.library.ibv_query_port)(self.context, self.port, &mut attributes);
            done("ibv_query_port", status).map(|()| attributes)
        }
    }

    pub(crate) fn device_attributes(&self) -> io::Result<ibv_device_attr> {
        // SAFETY: the context is open, and zeros are a valid `ibv_device_attr`.
        unsafe {
            let mut attributes = zeroed();
            let status = (self.library.ibv_query_device)(self.context, &mut attributes);
            done("ibv_query_device", status).map(|()| attributes)
        }
    }

    /// An entry of the port's GID table.
    pub fn gid(&self, index: u8) -> Option<[u8; 16]> {
        let mut gid = ibv_gid([0; 16]);
        // SAFETY: the context is open.
        let status = unsafe {
            (self.library.ibv_query_gid)(self.context, self.port, index.into(), &mut gid)
        };
        (status == 0).then_some(gid.0)
    }

    /// An entry of the port's P_Key table.
    pub fn pkey(&self, index: u16) -> Option<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open.
        let status = unsafe {
            (self.library.ibv_query_pkey)(self.context, self.port, index.into(), &mut pkey)
        };
        (status == 0).then_some(u16::from_be(pkey))
    }
}

fn open_device(library: &Library, name: &str) -> io::Result<*mut ibv_context> {
    // SAFETY: the list has `count` valid entries with valid names, and an open device outlives its list.
    unsafe {
        // Before Linux 5.12, a fork could otherwise move registered pages to the child. If another library has
        // registered memory already it is too late, and the program lives with that library's choice.
        let is_fork_unsafe = library
            .ibv_is_fork_initialized
            .is_none_or(|status| status() == IBV_FORK_DISABLED);
        if is_fork_unsafe && (library.ibv_fork_init)() != 0 {
            tracing::warn!("ibv_fork_init failed, so a rank must not fork");
        }
        let mut count = 0;
        let list = made(
            "ibv_get_device_list",
            (library.ibv_get_device_list)(&mut count),
        )?;
        let devices = std::slice::from_raw_parts(list, count.max(0) as usize);
        let name_of = |device| CStr::from_ptr((library.ibv_get_device_name)(device)).to_bytes();
        let context = match devices.iter().find(|it| name_of(**it) == name.as_bytes()) {
            Some(device) => made("ibv_open_device", (library.ibv_open_device)(*device)),
            None => Err(io::Error::other("libibverbs does not list this adapter")),
        };
        (library.ibv_free_device_list)(list);
        context
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: each was made once, and the domain goes before its context.
        unsafe {
            if !self.domain.is_null() {
                (self.library.ibv_dealloc_pd)(self.domain);
            }
            (self.library.ibv_close_device)(self.context);
        }
    }
}
