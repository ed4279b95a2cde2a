"""``.. option-table:: Batches`` lists what ``celery_batches.options`` declares on that owner."""

from dataclasses import fields

from sphinx.util.docutils import SphinxDirective

from celery_batches import options


class OptionTable(SphinxDirective):
    required_arguments = 1

    def run(self):
        (owner,) = self.arguments
        self.env.note_dependency(options.__file__)
        declared = fields(options.Options) + fields(options.Settings)
        prefix = "batches_" if owner == "worker" else ""
        rows = [
            (
                f"``{prefix}{option.name}``",
                f"``{option.default!r}``",
                option.metadata["kind"].description,
                option.metadata["help"],
            )
            for option in declared
            if option.metadata["on"] == owner
        ]
        if not rows:
            raise self.error(f"No option is declared on {owner!r}")
        lines = [".. list-table::", "   :header-rows: 1", "   :widths: 26 10 22 42", ""]
        for first, *rest in [("Name", "Default", "Takes", "Meaning"), *rows]:
            lines += [f"   * - {first}", *(f"     - {cell}" for cell in rest)]
        return self.parse_text_to_nodes("\n".join(lines))


def setup(app):
    app.add_directive("option-table", OptionTable)
    return {"parallel_read_safe": True}
