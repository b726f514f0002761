//! The declarations of the header, and the list of the manual.

use crate::table::Area;

pub fn header(template: &str, areas: &[Area]) -> String {
    // Build systems test for a constant with `#ifdef`.
    let words: Vec<&str> = template.split_whitespace().collect();
    let enumerators = words
        .windows(2)
        .filter(|pair| pair[1] == "=" && pair[0].starts_with("MPI_"));
    let macros: String = enumerators
        .map(|pair| format!("#define {0} {0}\n", pair[0]))
        .collect();
    template
        .replace("@ENUMERATORS@", &macros)
        .replace("@FUNCTIONS@", &declarations(areas))
}

fn declarations(areas: &[Area]) -> String {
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
    let absent = areas.iter().filter(|area| area.module.is_none());
    let rows = absent.map(|area| {
        format!(
            "| {} | `MPI_{}` and {} more |\n",
            area.title,
            area.functions[0].name,
            area.functions.len() - 1
        )
    });
    format!(
        "| Unsupported | Functions |\n|---|---|\n{}",
        rows.collect::<String>()
    )
}
