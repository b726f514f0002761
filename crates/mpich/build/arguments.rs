//! How each parameter of a standard function is translated. Its C type tells for a handle, and its name for an int.

use crate::table::{Function, Parameter};

const HANDLES: [&str; 11] = [
    "Comm",
    "Datatype",
    "Errhandler",
    "File",
    "Group",
    "Info",
    "Message",
    "Op",
    "Request",
    "Session",
    "Win",
];

/// How the names of the functions end that are given a handle through a pointer. The others store a new one there.
const CHANGE_A_HANDLE: [&str; 9] = [
    "_free",
    "_commit",
    "_close",
    "_disconnect",
    "Cancel",
    "Start",
    "Test",
    "Wait",
    "Mrecv",
];

/// Which of the two interfaces a type is of.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Mpich,
    Abi,
}

pub fn rust_type(c_type: &str, depth: usize, side: Side) -> String {
    let name = match (c_type, depth, side) {
        ("void", 1, _) => "Address",
        (_, 1, _) if c_type.contains("_function") => "Address",
        (_, 1.., _) => return format!("Pointer<{}>", rust_type(c_type, depth - 1, side)),
        ("int" | "MPI_Fint" | "MPI_T_cb_safety", ..) => "c_int",
        ("char", ..) => "c_char",
        ("double", ..) => "f64",
        ("MPI_Aint" | "MPI_Count" | "MPI_Offset", ..) => "i64",
        ("MPI_Status", _, Side::Mpich) => "Status",
        ("MPI_Status", _, Side::Abi) => "AbiStatus",
        ("MPI_File", ..) => "usize",
        (.., Side::Mpich) if handle(c_type).is_some() => "c_int",
        _ if c_type.starts_with("MPI_") => "usize",
        // `own.txt` names types of Rust.
        _ => c_type,
    };
    name.into()
}

pub fn handle(c_type: &str) -> Option<&str> {
    let name = c_type.strip_prefix("MPI_")?;
    HANDLES.contains(&name).then_some(name)
}

/// The expression that the standard ABI's function is given. A temporary in it stores its results when it is dropped.
pub fn translated(function: &Function, parameter: &Parameter) -> String {
    let name = format!("r#{}", parameter.name);
    let is_const = parameter.text.contains("const ");
    if parameter.c_type == "MPI_Status" {
        return match parameter.name {
            "statuses" => format!("Statuses::new({name}, {}).pointer()", requests(function)),
            _ if is_const => format!("status::read({name}).as_mut().into()"),
            _ => format!("OneStatus::new({name}).pointer()"),
        };
    }
    let Some(kind) = kind(function, parameter) else {
        return name;
    };
    let is_array = parameter.text.contains("[]");
    let (wrapper, arguments) = match (parameter.c_type, parameter.depth) {
        ("void", _) if parameter.name == "buffer_addr" => {
            ("Single", format!("output({name}.into())"))
        }
        ("void", _) | (_, 0) => return format!("{kind}::to_abi({name})"),
        _ if is_array => {
            let way = match parameter.name {
                _ if is_const => "input",
                "requests" => "changed",
                _ => "output",
            };
            (
                "Array",
                format!("{way}({name}, {})", length(function, parameter)),
            )
        }
        _ if is_changed(function, parameter) => ("Single", format!("changed({name})")),
        _ => ("Single", format!("output({name})")),
    };
    match parameter.c_type {
        "void" => format!("{wrapper}::<{kind}>::{arguments}.pointer().address()"),
        _ => format!("{wrapper}::<{kind}>::{arguments}.pointer()"),
    }
}

fn kind<'a>(function: &Function, parameter: &Parameter<'a>) -> Option<&'a str> {
    if let Some(handle) = handle(parameter.c_type) {
        return Some(handle);
    }
    let is_value = parameter.depth == 0;
    Some(match (parameter.c_type, parameter.name) {
        // These get a status as it is, and so give MPICH's values.
        _ if function.name.starts_with("Status_get_") => return None,
        ("void", "sendbuf" | "recvbuf" | "inbuf" | "inoutbuf" | "buffer" | "buffer_addr") => {
            "Buffer"
        }
        ("MPI_Offset", "disp") if is_value => "Displacement",
        ("int", "rank") if is_value => "Rank",
        ("int", name) => match name {
            "dest" | "source" | "root" | "target_rank" | "rank_source" | "rank_dest" | "ranks1"
            | "ranks2" | "sources" | "destinations" => "Rank",
            "tag" | "sendtag" | "recvtag" => "Tag",
            "error" | "errorclass" => "ErrorCode",
            "errorcode" if function.name != "Abort" => "ErrorCode",
            "required" | "provided" => "ThreadLevel",
            "amode" | "assert" => "Mode",
            "combiner" => "Combiner",
            "dargs" => "DistributionArgument",
            "distribs" => "Distribution",
            "lock_type" => "LockType",
            "order" => "Order",
            "result" => "Comparison",
            "split_type" => "SplitType",
            "status" => "Topology",
            "typeclass" => "TypeClass",
            "whence" => "Whence",
            _ if name.ends_with("keyval") => "Key",
            _ => return None,
        },
        _ => return None,
    })
}

fn is_changed(function: &Function, parameter: &Parameter) -> bool {
    (function.name.starts_with("Imrecv") && parameter.name == "message")
        || CHANGE_A_HANDLE
            .iter()
            .any(|end| function.name.trim_end_matches("_c").ends_with(end))
}

fn requests(function: &Function) -> &'static str {
    match function.parameters.contains("incount") {
        true => "incount",
        false => "count",
    }
}

/// The expression for the length of an array.
fn length(function: &Function, parameter: &Parameter) -> String {
    let is_among_neighbors = function.name.contains("eighbor_alltoallw");
    let length = match (function.name.as_str(), parameter.name) {
        (_, "sendtypes") => &format!("parts(sendbuf, comm, {is_among_neighbors}, 0)"),
        (_, "recvtypes") => &format!("parts(recvbuf, comm, {is_among_neighbors}, 1)"),
        (_, "requests") => requests(function),
        (_, "types") => "count",
        (_, "distribs" | "dargs") => "ndims",
        (_, "ranks1" | "ranks2") | ("Dist_graph_create", "sources") => "n",
        ("Dist_graph_create", "destinations") => "degrees.all(n).map(i64::from).sum::<i64>()",
        ("Dist_graph_create_adjacent", "sources") => "indegree",
        ("Dist_graph_create_adjacent", "destinations") => "outdegree",
        ("Dist_graph_neighbors", "sources") => "maxindegree",
        ("Dist_graph_neighbors", "destinations") => "maxoutdegree",
        (function, name) => panic!("how long is {name} of {function}?"),
    };
    length.into()
}
