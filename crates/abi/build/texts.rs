//! The declarations of the header, and the list of the manual.

use crate::table::Area;

pub fn declarations(areas: &[Area]) -> String {
    let mut text = String::new();
    for area in areas {
        let (heading, attribute) = match area.module {
            Some(_) => (area.title.clone(), String::new()),
            None => (
                format!("Unsupported: {}", area.title),
                format!(" RMPI_UNSUPPORTED({:?})", area.title),
            ),
        };
        text += &format!("\n/* {heading} */\n");
        for function in &area.functions {
            let name = &function.name;
            let returns = function.returns.as_deref().unwrap_or("int");
            let parameters = match function.parameters.as_str() {
                "" => "void".into(),
                parameters => parameters.replace(['{', '}'], ""),
            };
            text += &format!("{returns} MPI_{name}({parameters}){attribute};\n");
            text += &format!("{returns} PMPI_{name}({parameters});\n");
        }
    }
    text
}

pub fn manual(areas: &[Area]) -> String {
    let mut text = String::from("| Area | `MPI_` |\n|---|---|\n");
    let mut unsupported = Vec::new();
    for area in areas {
        let names = area.functions.iter().map(|it| it.name.as_str());
        let names: Vec<&str> = names.filter(|name| !name.ends_with("_c")).collect();
        match area.module {
            Some(_) => text += &format!("| {} | {} |\n", area.title, names.join(", ")),
            None => unsupported.push(area.title.as_str()),
        }
    }
    text + &format!("\nUnsupported: {}.\n", unsupported.join("; "))
}
